package main

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"os"
	"strings"

	"github.com/spf13/pflag"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/devcontainer"
	"github.com/sandbox/sandbox/internal/specfile"
	"github.com/sandbox/sandbox/provider"
)

// specFlags describe a sandbox. They override the file's settings.
type specFlags struct {
	// set tells a flag that was given its zero value from one that was not given.
	set        *pflag.FlagSet
	file       string
	spec       sandbox.Spec
	limits     specfile.Limits
	env, binds []string
	labels     labels
	egress     egressFlags
	state      stateFlags
	cluster    clusterFlags
	gpus       specfile.Whole
	containers bool
	// devContainer and providers are set before the flags are applied.
	devContainer *devContainer
	providers    []sandbox.Provider
}

func (f *specFlags) register(flags *pflag.FlagSet) {
	flags.StringVarP(&f.file, "file", "f", "", "read the spec from a YAML or JSON `FILE`, or a devcontainer.json")
	f.registerGuest(flags)
	f.state.register(flags)
}

// registerGuest adds the flags that suit many sandboxes at once, and so are the flags of `sandbox serve` too.
func (f *specFlags) registerGuest(flags *pflag.FlagSet) {
	flags.StringVar(&f.spec.Image, "image", "", "run the image `REF` (default host)")
	flags.StringArrayVarP(&f.env, "env", "e", nil, "set `K=V`, or with K alone copy this shell's value")
	flags.StringVarP(&f.spec.User, "user", "u", "", "run as `USER[:GROUP]`")
	flags.StringVarP(&f.spec.Dir, "workdir", "w", "", "run in `DIR`")
	flags.StringArrayVar(&f.binds, "bind", nil, "show a host directory or file as `HOST:GUEST[:rw][:sockets]`")
	f.labels = labels{}
	flags.Var(textFlag{f.labels}, "label", "label it with `K=V`, for ls")
	f.registerBoundary(flags)
}

// registerBoundary adds the flags that say where a sandbox runs and what it may do, which `sandbox build` has too.
func (f *specFlags) registerBoundary(flags *pflag.FlagSet) {
	f.set = flags
	flags.Var(textFlag{&f.spec.Isolation}, "isolation",
		"accept these `BOUNDARIES`: container,user-kernel,microvm,wasm (default all but container)")
	flags.StringVar(&f.spec.Provider, "provider", "", "use this `PROVIDER`; doctor lists them")
	f.cluster.register(flags)
	flags.BoolVar(&f.spec.Pull, "pull", false, "ask the registry even if the tag is cached")
	flags.Var(textFlag{&f.limits.Memory}, "memory", "limit memory to `SIZE`, such as 256MiB")
	flags.Var(textFlag{&f.limits.CPUs}, "cpus", "limit processor time to `N` CPUs")
	flags.Var(textFlag{&f.limits.Processes}, "pids", "limit processes and threads to `N`")
	flags.Var(textFlag{&f.limits.Disk}, "disk", "limit written files to `SIZE`")
	flags.Var(textFlag{&f.gpus}, "gpus", "attach `N` GPUs, on a cluster that has them")
	flags.BoolVar(&f.spec.AllowNewPrivileges, "allow-new-privileges", false, "let setuid programs work")
	flags.BoolVar(&f.containers, "containers", false, "let the image's dockerd or Podman run containers")
	f.egress.register(flags)
}

// build returns the spec of the file, if there is one, with the flags applied. It sets f.providers.
func (f *specFlags) build() (spec sandbox.Spec, err error) {
	var clusters []specfile.Cluster
	if devcontainer.IsFile(f.file) {
		f.devContainer, spec, err = loadDevContainer(f.file)
	} else if f.file != "" {
		spec, clusters, err = specfile.LoadSpec(f.file)
	}
	if err != nil {
		return spec, err
	}
	if f.providers, err = f.cluster.providers(clusters); err != nil {
		return spec, err
	}
	return f.applyTo(spec)
}

// applyTo returns spec with the flags applied.
func (f *specFlags) applyTo(spec sandbox.Spec) (sandbox.Spec, error) {
	// Naming an engine here accepts its boundary, unless the boundaries are named too.
	spec.Isolation = cmp.Or(f.spec.Isolation, spec.Isolation, isolationOf(f.providers, f.spec.Provider))
	override(&spec.Provider, f.spec.Provider)
	override(&spec.Image, f.spec.Image)
	overrideIfGiven(f.set, "pull", &spec.Pull, f.spec.Pull)
	if overrideIfGiven(f.set, "user", &spec.User, f.spec.User) {
		spec.Reset |= sandbox.ResetUser
	}
	if overrideIfGiven(f.set, "workdir", &spec.Dir, f.spec.Dir) {
		spec.Reset |= sandbox.ResetDir
	}
	if overrideIfGiven(f.set, "allow-new-privileges", &spec.AllowNewPrivileges, f.spec.AllowNewPrivileges) {
		spec.Reset |= sandbox.ResetNewPrivileges
	}
	if f.containers {
		spec.Require = append(spec.Require, provider.Containers)
	} else if f.set.Changed("containers") {
		return spec, errors.New("--containers=false cannot take containers from a file or a name; leave the flag out")
	}
	if overrideIfGiven(f.set, "gpus", &spec.GPUs, int(f.gpus)) {
		spec.Reset |= sandbox.ResetGPUs
	}
	limits := f.limits.Convert()
	override(&spec.Limits.Memory, limits.Memory)
	override(&spec.Limits.CPUs, limits.CPUs)
	override(&spec.Limits.Processes, limits.Processes)
	override(&spec.Limits.Disk, limits.Disk)

	if spec.Labels == nil {
		spec.Labels = map[string]string{}
	}
	maps.Copy(spec.Labels, f.labels)
	if spec.Env == nil {
		spec.Env = map[string]string{}
	}
	if err := addVariables(spec.Env, f.env); err != nil {
		return spec, err
	}
	for _, entry := range f.binds {
		bind, err := parseBind(entry)
		if err != nil {
			return spec, err
		}
		spec.Binds = append(spec.Binds, bind)
	}
	egressErr := f.egress.addTo(&spec.Egress, f.set)
	stateErr := f.state.addTo(&spec, f.set)
	return spec, errors.Join(egressErr, stateErr)
}

// addVariables adds the values of -e to env.
func addVariables(env map[string]string, entries []string) error {
	for _, entry := range entries {
		name, value, ok := strings.Cut(entry, "=")
		if !ok {
			value, ok = os.LookupEnv(name)
		}
		if !ok {
			return fmt.Errorf("-e %s: that variable is not set here; give its value as %[1]s=VALUE", name)
		}
		env[name] = value
	}
	return nil
}

// override sets *setting to the value of a flag, unless that is zero.
func override[T comparable](setting *T, flag T) { *setting = cmp.Or(flag, *setting) }

// overrideIfGiven sets *setting to value if the named flag was given, and reports whether it was. It is for
// a flag whose zero value means something, as in --pull=false.
func overrideIfGiven[T any](flags *pflag.FlagSet, name string, setting *T, value T) (isGiven bool) {
	isGiven = flags.Changed(name)
	if isGiven {
		*setting = value
	}
	return isGiven
}

// parseBind parses a value of --bind.
func parseBind(entry string) (sandbox.Bind, error) {
	paths, sockets := strings.CutSuffix(entry, ":sockets")
	paths, writable := strings.CutSuffix(paths, ":rw")
	if !writable {
		paths = strings.TrimSuffix(paths, ":ro")
	}
	colon := strings.LastIndex(paths, ":/")
	if colon <= 0 || strings.Contains(paths[colon+1:], ":") {
		return sandbox.Bind{}, fmt.Errorf("--bind %s: use HOST:/GUEST, and add :rw to let the guest write", entry)
	}
	return sandbox.Bind{Host: paths[:colon], Guest: paths[colon+1:], Writable: writable, Sockets: sockets}, nil
}
