//go:build linux

package nested

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/guest/trust"
	"github.com/sandbox/sandbox/internal/proto/stub"
)

// RuntimeName is the name under which an engine finds the agent's program, in place of the image's OCI runtime.
const RuntimeName = "runc"

// runtimes are the image's programs that RunRuntime can run, in order. They take the same arguments.
var runtimes = []string{"runc", "crun"}

// systemDirs are searched after PATH, which an engine may not pass on.
var systemDirs = []string{"/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin"}

// RunRuntime makes the container or the process that args describe trust the gateway's authority, and then becomes the
// image's OCI runtime. The engine never sees the change, so none of it gets into an image that it builds.
func RunRuntime(args []string) error {
	program, err := findRuntime(slices.Concat(filepath.SplitList(os.Getenv("PATH")), systemDirs))
	if err != nil {
		return err
	}
	if err := addTrust(args, trust.ContainerVariables(stub.TrustDir)); err != nil {
		return fmt.Errorf("pass the gateway's authority to a container: %w", err)
	}
	return unix.Exec(program, append([]string{program}, args...), os.Environ())
}

// findRuntime returns the path of the first of runtimes that is in one of dirs, other than binDir.
func findRuntime(dirs []string) (string, error) {
	for _, name := range runtimes {
		for _, dir := range dirs {
			program := filepath.Join(dir, name)
			if filepath.IsAbs(dir) && filepath.Clean(dir) != binDir && unix.Access(program, unix.X_OK) == nil {
				return program, nil
			}
		}
	}
	return "", errors.New("the image has neither runc nor crun; install one of them")
}

// addTrust edits the file that a runtime's arguments name: a bundle's configuration, or a further process.
func addTrust(args []string, variables map[string]string) error {
	_, rest := cutOptions(args)
	if len(rest) == 0 {
		return nil
	}
	options, _ := cutOptions(rest[1:])
	switch verb, process := rest[0], cmp.Or(options["process"], options["p"]); {
	case verb == "create", verb == "run":
		config := filepath.Join(cmp.Or(options["bundle"], options["b"]), "config.json")
		return editFile(config, func(config object) error { return editConfig(config, variables) })
	case verb == "exec" && process != "": // any other process takes its variables from the bundle
		return editFile(process, func(process object) error { return editProcess(process, variables) })
	}
	return nil
}

// optionsWithValues are those that engines pass to a runtime, up to the container's id, and that take a value.
var optionsWithValues = []string{
	"b", "bundle", "cgroup-manager", "console-socket", "criu", "log", "log-format", "log-level", "p", "pid-file",
	"pidfd-socket", "preserve-fds", "process", "root", "rootless",
}

// cutOptions splits args at the first one that is not an option, and returns the options' values by name.
func cutOptions(args []string) (options map[string]string, rest []string) {
	options = map[string]string{}
	for len(args) > 0 && strings.HasPrefix(args[0], "-") {
		name, value, hasValue := strings.Cut(strings.TrimLeft(args[0], "-"), "=")
		args = args[1:]
		if !hasValue && len(args) > 0 && slices.Contains(optionsWithValues, name) {
			value, args = args[0], args[1:]
		}
		options[name] = value
	}
	return options, args
}

// An object is a JSON object. Its fields stay as they were written, since the engine's may be newer than ours.
type object map[string]json.RawMessage

// editFile has edit change the object in a file.
func editFile(name string, edit func(object) error) error {
	text, err := os.ReadFile(name)
	if err != nil {
		return err
	}
	contents := object{}
	if err := json.Unmarshal(text, &contents); err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	if contents == nil {
		return fmt.Errorf("%s holds no object", name)
	}
	if err := edit(contents); err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	if text, err = json.Marshal(contents); err != nil {
		return err
	}
	return os.WriteFile(name, text, 0o600)
}

// editField has edit change one field of o, which is the zero value if it is absent.
func editField[T any](o object, name string, edit func(*T) error) (err error) {
	var value T
	if text, isPresent := o[name]; isPresent {
		if err := json.Unmarshal(text, &value); err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
	}
	if err := edit(&value); err != nil {
		return err
	}
	o[name], err = json.Marshal(value)
	return err
}

// trustMount is in every container, even before there is an authority, since a later process may need it.
const trustMount = `{"type": "bind", "source": "` + stub.TrustDir + `", "destination": "` + stub.TrustDir + `",
	"options": ["bind", "ro", "nosuid", "nodev", "noexec"]}`

// editConfig gives a container trustMount, and its first process the variables and the workload's OOM score.
func editConfig(config object, variables map[string]string) error {
	err := editField(config, "mounts", func(mounts *[]json.RawMessage) error {
		*mounts = append(*mounts, json.RawMessage(trustMount))
		return nil
	})
	if err != nil {
		return err
	}
	return editField(config, "process", func(process *object) error {
		if *process == nil {
			return nil
		}
		// dockerd asks for 0, and has the workload's score itself. The kernel would then kill it before any container.
		if string((*process)["oomScoreAdj"]) == "0" {
			(*process)["oomScoreAdj"] = json.RawMessage(stub.WorkloadOOMScore)
		}
		return editProcess(*process, variables)
	})
}

// editProcess gives a process each of variables that it does not set itself.
func editProcess(process object, variables map[string]string) error {
	return editField(process, "env", func(env *[]string) error {
		for _, name := range slices.Sorted(maps.Keys(variables)) {
			if !slices.ContainsFunc(*env, func(entry string) bool { return strings.HasPrefix(entry, name+"=") }) {
				*env = append(*env, name+"="+variables[name])
			}
		}
		return nil
	})
}
