// Package compose turns a Compose file into a [sandbox.GroupSpec].
//
// The file may come from a checkout that nobody has read, so it grants nothing. It sees no variable of the host's, and
// no file outside its project. What it asks of the host, such as a privilege or the Docker socket, is refused.
package compose

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"

	"github.com/compose-spec/compose-go/v2/loader"
	"github.com/compose-spec/compose-go/v2/types"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/build"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/internal/text/printable"
)

// ErrRefused is matched by the error for a file that asks for what no sandbox is given.
var ErrRefused = errors.New("compose: refused")

// Options say how to read a project.
type Options struct {
	// Files are merged in order. There must be at least one.
	Files []string
	// Root is the directory that no path may leave. The default is that of the first file.
	Root string
	// Env has the only variables that the files can read, besides those of the project's .env.
	Env map[string]string
	// Profiles turns on the services that have them.
	Profiles []string
	// Workspace names a service that the caller runs itself, over a workspace. Its volumes and ports are not read.
	Workspace string
}

// A Project is what the files describe.
type Project struct {
	// Services are sorted by name.
	Services []Service
	// LeftOut has a sentence for each thing that the files ask for in vain.
	LeftOut []string
}

// A Service is one member of the group.
type Service struct {
	// Member has all but the image, the volumes and the copies. Its spec has only what the file sets.
	sandbox.Member
	// Image is set, or else Build has a context and a Dockerfile inside the project.
	Image string
	Build build.Options
	// Ports are for the caller to publish.
	Ports []Port

	// volumes have their names within the project.
	volumes []sandbox.Mount
	copies  []fileCopy
	// isIsolated says that the service is on no network that leads outside.
	isIsolated bool
}

// A Port is a TCP port to publish. Host is zero if any will do.
type Port struct{ Host, Guest int }

// maxServices is the size of the largest group, and maxPorts bounds the listeners that a project takes on the host.
const maxServices, maxPorts = 64, 1024

// Load reads a project. Its error names every refusal, each with its file and line, and is safe to print.
func Load(ctx context.Context, opts Options) (*Project, error) {
	r, err := newReader(opts)
	if err != nil {
		return nil, printableError{err}
	}
	if err := r.readServices(ctx); err != nil {
		return nil, printableError{fmt.Errorf("%s: %w", opts.Files[0], err)}
	}
	if err := errors.Join(r.refusals...); err != nil {
		return nil, err
	}
	return &r.project, nil
}

// A printableError may quote the project's files.
type printableError struct{ cause error }

func (e printableError) Error() string { return printable.Lines(e.cause.Error()) }
func (e printableError) Unwrap() error { return e.cause }

func (r *reader) readServices(ctx context.Context) error {
	model, err := r.load(ctx)
	switch {
	case err != nil:
		return err
	case len(model.Services) == 0:
		return errors.New("no service is turned on")
	case len(model.Services) > maxServices:
		return fmt.Errorf("%w: more than %d services are turned on", sandbox.ErrLimit, maxServices)
	}
	ports := 0
	for _, name := range slices.Sorted(maps.Keys(model.Services)) {
		s := r.service(model, model.Services[name])
		r.project.Services = append(r.project.Services, s)
		ports += len(s.Ports)
		if ports > maxPorts {
			return fmt.Errorf("%w: more than %d ports are published", sandbox.ErrLimit, maxPorts)
		}
		if err := cmp.Or(ctx.Err(), r.cost.check()); err != nil {
			return err
		}
	}
	return nil
}

// A reader is one call of Load.
type reader struct {
	Options
	// dir is where relative paths start. It and Root are absolute, and have no links.
	dir      string
	sources  []source
	project  Project
	refusals []error
	cost     cost
	// volumeUsers has the first service that mounts each named volume.
	volumeUsers map[string]string
}

func newReader(opts Options) (r *reader, err error) {
	if len(opts.Files) == 0 {
		return nil, errors.New("compose: no file is named")
	}
	r = &reader{Options: opts, volumeUsers: map[string]string{}}
	if r.dir, err = hostfs.Resolve(filepath.Dir(opts.Files[0])); err != nil {
		return nil, err
	}
	if r.Root, err = hostfs.Resolve(cmp.Or(opts.Root, r.dir)); err != nil {
		return nil, err
	}
	for _, file := range opts.Files {
		absolute, err := filepath.Abs(file)
		if err != nil {
			return nil, err
		}
		text, err := r.readText(absolute)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", file, err)
		}
		documents, err := r.cost.parse(text)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", file, err)
		}
		r.sources = append(r.sources, source{file, text, documents})
	}
	return r, nil
}

// load has compose-go merge, interpolate and check the files. It reads no other file that has not been checked.
func (r *reader) load(ctx context.Context) (_ *types.Project, err error) {
	defer func() {
		if failure := recover(); failure != nil { // compose-go asserts types in what it has not validated yet
			err = fmt.Errorf("a value has the wrong type: %v", failure)
		}
	}()
	env, err := r.variables()
	if err != nil {
		return nil, err
	}
	details := types.ConfigDetails{WorkingDir: r.dir, Environment: env}
	for _, s := range r.sources {
		details.ConfigFiles = append(details.ConfigFiles, types.ConfigFile{Filename: s.name, Content: []byte(s.text)})
	}
	model, err := loader.LoadModelWithContext(ctx, details, r.configure)
	if err := cmp.Or(r.cost.check(), err); err != nil {
		return nil, err
	}
	if _, hasInclude := model["include"]; hasInclude {
		return nil, fmt.Errorf("%w: %s; name each file with -f", ErrRefused, r.whereAtTop("include"))
	}
	if _, hasJobs := model["jobs"]; hasJobs {
		delete(model, "jobs")
		r.project.LeftOut = append(r.project.LeftOut, r.whereAtTop("jobs")+" is left out")
	}
	services, _ := model["services"].(map[string]any)
	if err := checkChains(services); err != nil {
		return nil, err
	}
	return loader.ModelToProject(model, loader.ToOptions(&details, []func(*loader.Options){r.configure}), details)
}

// configure keeps compose-go from opening any file but through a baseLoader.
func (r *reader) configure(o *loader.Options) {
	o.SetProjectName("project", true)
	o.Profiles = r.Profiles
	o.SkipInclude, o.SkipResolveEnvironment, o.SkipResolveLabels = true, true, true
	bases := &baseLoader{reader: r, dir: r.dir}
	o.ResourceLoaders = []loader.ResourceLoader{bases}
	o.Listeners = []loader.Listener{bases.startChain}
	r.cost.watch(o.Interpolate)
}
