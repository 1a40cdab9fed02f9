package interpreter

import (
	"embed"
	"encoding/json"
	"path"
	"slices"
)

// A Language is what a context runs. Any but these is the name or the language, in lower case, of a Jupyter kernel in
// the image. One that the image lacks gives [errors.ErrUnsupported].
type Language string

// The languages.
const (
	Python     Language = "python"     // python3, from 3.8
	JavaScript Language = "javascript" // node, from 18
	TypeScript Language = "typescript" // node, with the package typescript before 22.13
	Bash       Language = "bash"       // bash and python3
)

//go:embed kernel/python/*.py kernel/javascript/*.js
var kernelFiles embed.FS

// sourcesVariable is the environment variable that carries a kernel's source into the guest. A variable
// leaves no file there, and does not fill the audit log, which records only the names of variables.
const sourcesVariable = "SANDBOX_KERNEL"

// noKernel is what a kernel prints before it exits, if the image lacks what its language needs.
const noKernel = "the image has no kernel for it"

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
for name in "channel hooks children interrupts charts display reseed ipython cells bash jupyter main".split():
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

// host returns the language in which the kernel for l is written.
func (l Language) host() Language {
	if l == JavaScript || l == TypeScript {
		return JavaScript
	}
	return Python
}

// command returns the arguments that start a kernel for l.
func (l Language) command() []string { return append(slices.Clip(runtimes[l.host()].args), string(l)) }

// sources returns a kernel's files by name, as JSON.
func (l Language) sources() (string, error) {
	dir := path.Join("kernel", string(l.host()))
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
