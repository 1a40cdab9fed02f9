package main

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/build"
	"github.com/sandbox/sandbox/compose"
	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/devcontainer"
	"github.com/sandbox/sandbox/internal/text/printable"
)

// A devContainer is the devcontainer.json that -f names. Its methods do nothing if it is nil.
type devContainer struct {
	*devcontainer.Container
	// project has the other services of its Compose file, if it has one, and links lead to those.
	project *compose.Project
	links   []egress.Link
	stop    func(context.Context) error
}

// loadDevContainer returns the file, and the part of it that is a spec. It tells the user what is left out.
func loadDevContainer(path string) (*devContainer, sandbox.Spec, error) {
	c, err := devcontainer.Load(path)
	if err != nil {
		return nil, sandbox.Spec{}, err
	}
	for _, sentence := range c.LeftOut {
		tell("%s: %s", filepath.Base(path), printable.Line(sentence))
	}
	d := &devContainer{Container: c}
	err = d.readServices(context.Background()) // it only reads a few files
	return d, sandbox.Spec{User: c.User, Env: c.Env}, err
}

// addTo makes the checkout the default workspace, and gives spec the container's directory.
func (d *devContainer) addTo(spec *sandbox.Spec, workspace *workspaceFlags) {
	if d == nil {
		return
	}
	workspace.dir = cmp.Or(workspace.dir, d.Checkout)
	top := d.Folder
	if workspace.dir != "" {
		top = sandbox.WorkspaceDir
	}
	spec.Dir = cmp.Or(spec.Dir, top)
}

// chooseImage gives spec the container's image, which it builds if need be. It leaves an image that a flag has named,
// and that of a sandbox which is to be resumed.
func (d *devContainer) chooseImage(ctx context.Context, m *sandbox.Manager, spec *sandbox.Spec) error {
	if d == nil || spec.Image != "" || spec.From != "" {
		return nil
	}
	listings, err := m.List(ctx, nil)
	isResumed := func(l sandbox.Listing) bool { return l.Name != "" && l.Name == spec.Name }
	if err != nil || slices.ContainsFunc(listings, isResumed) {
		return err
	}
	name := "devcontainer/" + fmt.Sprintf("%x", sha256.Sum256([]byte(d.Checkout+" "+d.Build.File)))[:16]
	buildImage := func(opts build.Options) error {
		opts.Name, opts.Spec = name, *spec
		opts.Spec.Lifetime = 0 // that is the sandbox's own
		img, err := (&buildProgress{skipCached: true}).build(ctx, m, opts)
		spec.Image = img.Ref
		return err
	}
	if spec.Image = d.Image; spec.Image == "" {
		if err := buildImage(d.Build); err != nil {
			return err
		}
	}
	if len(d.DerivedEnv) == 0 {
		return nil
	}
	// Only a build knows the image's variables before the sandbox starts.
	var assignments []string
	for _, variable := range slices.Sorted(maps.Keys(d.DerivedEnv)) {
		assignments = append(assignments, variable+"="+d.DerivedEnv[variable])
	}
	dockerfile := "FROM base\nENV " + strings.Join(assignments, " ")
	name += ":variables"
	return buildImage(build.Options{
		File: "the variables", Dockerfile: []byte(dockerfile), Images: map[string]string{"base": spec.Image},
	})
}

// publish adds the container's ports to ports, on loopback. One that is in use is left out.
func (d *devContainer) publish(ctx context.Context, ports publishedPorts) {
	if d == nil {
		return
	}
	for _, port := range d.Ports {
		if err := ports.add(ctx, fmt.Sprint(port.Host, ":", port.Guest)); err != nil {
			tell("the port %d is left out: %v", port.Host, err)
		}
	}
}

// setUpMark exists in a sandbox whose commands for its creation have all succeeded.
const setUpMark = "/.devcontainer-set-up"

// setUp shows the workspace where the container expects it, and runs the set-up commands.
func (d *devContainer) setUp(ctx context.Context, sb sandbox.Sandbox) error {
	if d == nil {
		return nil
	}
	root := sb.Files().As("0")
	if _, err := root.Lstat(ctx, setUpMark); err != nil {
		if err := d.linkFolder(ctx, sb); err != nil {
			return err
		}
		if err := d.runSteps(ctx, sb, d.OnCreate); err != nil {
			return err
		}
		if err := root.WriteFile(ctx, setUpMark, nil, 0o644); err != nil {
			return err
		}
	}
	return d.runSteps(ctx, sb, d.OnStart)
}

// linkFolder makes the container's folder lead to the workspace, unless the image has something there.
func (d *devContainer) linkFolder(ctx context.Context, sb sandbox.Sandbox) error {
	root := sb.Files().As("0")
	if _, err := sb.Workspace(ctx); err != nil || d.Folder == sandbox.WorkspaceDir {
		return nil //nolint:nilerr // there is nothing to lead to
	}
	_ = root.Remove(ctx, d.Folder) // only an empty directory, such as WORKDIR leaves, or an earlier link
	if err := root.Mkdir(ctx, path.Dir(d.Folder), 0o755); err != nil {
		return err
	}
	err := root.Symlink(ctx, sandbox.WorkspaceDir, d.Folder)
	if errors.Is(err, fs.ErrExist) {
		tell("the checkout is at %s, since the image has files in %s", sandbox.WorkspaceDir, printable.Line(d.Folder))
		return nil
	}
	return err
}

// commandDir returns where commands start, or "" for the sandbox's own directory.
func (d *devContainer) commandDir(sb sandbox.Sandbox) string {
	if d == nil || d.Dir == "" || sb.Info().Dir != sandbox.WorkspaceDir {
		return ""
	}
	return path.Join(sandbox.WorkspaceDir, d.Dir)
}

// runSteps runs set-up commands, whose output goes to standard error.
func (d *devContainer) runSteps(ctx context.Context, sb sandbox.Sandbox, steps []devcontainer.Step) error {
	for _, step := range steps {
		output := &buildProgress{heading: "[" + step.Name + "]"}
		running, ctx := errgroup.WithContext(ctx)
		for _, args := range step.Commands {
			running.Go(func() error {
				cmd := sandbox.Cmd{Args: args, Dir: d.commandDir(sb), Label: step.Name, Stdout: output, Stderr: output}
				result, err := sb.Exec(ctx, cmd)
				if err == nil && result.ExitCode != 0 {
					err = fmt.Errorf("it exited with status %d", result.ExitCode)
				}
				return err
			})
		}
		err := running.Wait()
		output.flush()
		if err != nil {
			return fmt.Errorf("%s: %w", step.Name, err)
		}
	}
	return nil
}
