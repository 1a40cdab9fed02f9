package interpreter

import (
	"embed"
	"encoding/json"
	"path"
)

// A Language is what a context runs. Any but these gives [errors.ErrUnsupported].
type Language string

// The languages.
const (
	Python     Language = "python"     // python3, from 3.8
	JavaScript Language = "javascript" // node, from 18
)

//go:embed kernel/python/*.py kernel/javascript/*.js
var kernelFiles embed.FS

// sourcesVariable is the environment variable that carries a kernel's source into the guest. A variable
// leaves no file there, and does not fill the audit log, which records only the names of variables.
const sourcesVariable = "SANDBOX_KERNEL"

// A runtime is the command that loads a kernel's modules from sourcesVariable.
type runtime struct {
	args []string
	// takesSIGINT says that an interrupt also sends SIGINT, since the kernel may be too busy to read a request to stop.
	takesSIGINT bool
}

var runtimes = map[Language]runtime{
	// The working directory is off the path while the kernel loads, so that a json.py there cannot break it.
	Python: {takesSIGINT: true, args: []string{"python3", "-u", "-c", `import sys
sys.path = [p for p in sys.path if p]
import json, os
sources = json.loads(os.environ.pop("` + sourcesVariable + `"))
for name in "channel", "hooks", "children", "display", "reseed", "cells", "main":
    module = sys.modules["kernel_" + name] = type(sys)("kernel_" + name)
    exec(compile(sources["kernel_" + name + ".py"], "<kernel>", "exec"), vars(module))
module.serve()`}},

	// Stopping a callback skips the bookkeeping that those checks would abort for.
	JavaScript: {args: []string{"node", "--no-force-async-hooks-checks", "-e", `{
const sources = JSON.parse(process.env.` + sourcesVariable + `), loaded = {}, builtin = require;
delete process.env.` + sourcesVariable + `;
const load = (name) => {
  if (!name.startsWith("./")) return builtin(name);
  if (loaded[name]) return loaded[name];
  const run = builtin("vm").compileFunction(sources[name.slice(2)], ["require", "exports"], { filename: "<kernel>" });
  loaded[name] = {};
  run(load, loaded[name]);
  return loaded[name];
};
load("./main.js").serve(sources["watcher.js"], (name, options) => import(name, options));
}`}},
}

// sources returns a kernel's files by name, as JSON.
func (l Language) sources() (string, error) {
	dir := path.Join("kernel", string(l))
	entries, err := kernelFiles.ReadDir(dir)
	if err != nil {
		return "", err
	}
	files := map[string]string{}
	for _, entry := range entries {
		text, err := kernelFiles.ReadFile(path.Join(dir, entry.Name()))
		if err != nil {
			return "", err
		}
		files[entry.Name()] = string(text)
	}
	encoded, err := json.Marshal(files)
	return string(encoded), err
}
