package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"github.com/sirupsen/logrus"
	"github.com/spf13/cobra"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/build"
	"github.com/sandbox/sandbox/compose"
	"github.com/sandbox/sandbox/internal/sys/background"
)

// upFlags are those of `sandbox up`.
type upFlags struct {
	specFlags
	project     compose.Options
	name        string
	variables   []string
	persistence sandbox.Persistence
}

// upCommand returns `sandbox up`.
func upCommand() *cobra.Command {
	var f upFlags
	cmd := &cobra.Command{
		Use: "up [-f FILE] --name GROUP", Short: "Start a Compose file's services, in the background", Args: cobra.NoArgs,
		Long: "Start a Compose file's services as the sandboxes GROUP-SERVICE, and return once all are healthy.\n" +
			"A group that was stopped is resumed.",
		Example: "  sandbox up --name shop -e TAG=v2\n  sandbox exec shop-web -- pytest\n  sandbox down shop",
		RunE: func(cmd *cobra.Command, _ []string) error {
			if !isBackgroundOwner() {
				return startBackgroundOwner(cmd.Context())
			}
			return f.up(cmd.Context())
		},
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.StringArrayVarP(&f.project.Files, "file", "f", nil, "read `FILE` (default compose.yaml, or a name like it)")
	flags.StringVar(&f.name, "name", "", "call it `GROUP`")
	flags.StringArrayVar(&f.project.Profiles, "profile", nil, "turn on the services of `PROFILE`")
	flags.StringArrayVarP(&f.variables, "env", "e", nil, "let the file read `K=V`, or with K alone this shell's value")
	flags.StringVar(&f.project.Root, "project-directory", "", "let the file use all of `DIR` (default its own directory)")
	flags.Var(textFlag{&f.persistence}, "persist", "keep `LEVEL` when it is stopped: filesystem (default) or memory")
	f.registerBoundary(flags)
	_ = cmd.MarkFlagRequired("name") // the flag exists
	return cmd
}

// defaultComposeFiles returns the first of the usual names that exists, and its override if there is one.
func defaultComposeFiles() (files []string, _ error) {
	for _, name := range []string{"compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml"} {
		if _, err := os.Lstat(name); err != nil {
			continue
		}
		override := strings.Replace(name, ".", ".override.", 1)
		if _, err := os.Lstat(override); err == nil {
			return []string{name, override}, nil
		}
		return []string{name}, nil
	}
	return nil, errors.New("there is no compose.yaml here; name a file with -f")
}

// loadProject reads a Compose project, and tells of what is left out.
func loadProject(ctx context.Context, opts compose.Options) (*compose.Project, error) {
	logrus.SetOutput(io.Discard) // compose-go warns there, in a form of its own
	project, err := compose.Load(ctx, opts)
	if err != nil {
		return nil, err
	}
	for _, sentence := range project.LeftOut {
		tell("%s", sentence)
	}
	return project, nil
}

func buildWithProgress(ctx context.Context, m *sandbox.Manager, opts build.Options) (build.Image, error) {
	return (&buildProgress{skipCached: true}).build(ctx, m, opts)
}

func (f *upFlags) load(ctx context.Context) (_ *compose.Project, err error) {
	f.project.Env = map[string]string{}
	if err := addVariables(f.project.Env, f.variables); err != nil {
		return nil, err
	}
	if len(f.project.Files) == 0 {
		if f.project.Files, err = defaultComposeFiles(); err != nil {
			return nil, err
		}
	}
	return loadProject(ctx, f.project)
}

// up starts the group, leaves the terminal, and owns the group until all its members have ended or a signal comes.
func (f *upFlags) up(ctx context.Context) (err error) {
	base, err := f.build()
	if err != nil || f.name == "" {
		return cmp.Or(err, errors.New("--name: a group needs one"))
	}
	base.Persistence = f.persistence
	project, err := f.load(ctx)
	if err != nil {
		return err
	}
	ports, err := listenForServices(ctx, project)
	for _, listeners := range ports {
		defer listeners.close()
	}
	if err != nil {
		return err
	}
	running, _ := catchSignals(ctx)
	m, err := openManager(running, f.providers)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, m.Close()) }()
	spec, err := project.Group(running, m, compose.GroupOptions{Name: f.name, Base: base, Build: buildWithProgress})
	if err != nil {
		return err
	}
	group, outputs, err := startRecorded(running, m, spec)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, group.Close()) }()
	for name, listeners := range ports {
		listeners.serve(group.Member(name))
	}
	fmt.Fprintln(standardOutput, f.name)
	standardError.redirect(outputs[0].stream(true))
	if err := background.ReleaseStreams(); err != nil {
		return err
	}
	for _, member := range spec.Members {
		select {
		case <-group.Member(member.Name).Done():
		case <-running.Done():
		}
	}
	return nil
}

// startRecorded starts a group whose members' output goes to the files of `sandbox logs`.
func startRecorded(
	ctx context.Context, m *sandbox.Manager, spec sandbox.GroupSpec,
) (_ *sandbox.Group, outputs []*outputFile, _ error) {
	for i, member := range spec.Members {
		output, err := createOutput(spec.Name+"-"+member.Name, false)
		if err != nil {
			return nil, nil, err
		}
		outputs = append(outputs, output)
		cmd := &spec.Members[i].Cmd
		cmd.Label, cmd.Stdout, cmd.Stderr = recordedLabel, output.stream(false), output.stream(true)
	}
	group, err := m.StartGroup(ctx, spec)
	if err == nil {
		return group, outputs, nil
	}
	listings, listErr := m.List(context.WithoutCancel(ctx), nil)
	for _, member := range spec.Members {
		name := spec.Name + "-" + member.Name
		if listErr == nil && !slices.ContainsFunc(listings, func(l sandbox.Listing) bool { return l.Name == name }) {
			removeOutput(name)
		}
	}
	return nil, nil, err
}

// firstUnprivilegedPort is the lowest that a file may take on the host.
const firstUnprivilegedPort = 1024

// listenForServices opens the published ports, on loopback only, and tells where each is. The caller closes the result,
// even after an error.
func listenForServices(ctx context.Context, project *compose.Project) (map[string]publishedPorts, error) {
	all := map[string]publishedPorts{}
	for _, service := range project.Services {
		listeners := publishedPorts{}
		all[service.Name] = listeners
		for _, port := range service.Ports {
			if port.Host < firstUnprivilegedPort {
				port.Host = 0
			}
			if err := listeners.add(ctx, fmt.Sprint(port.Host, ":", port.Guest)); err != nil {
				return all, fmt.Errorf("service %s: %w", service.Name, err)
			}
		}
		for listener, port := range listeners {
			tell("port %d of %s is at %s", port, service.Name, listener.Addr())
		}
	}
	return all, nil
}
