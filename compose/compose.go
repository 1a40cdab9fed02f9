// Package compose turns a Compose file into a [sandbox.GroupSpec].
//
// The file may come from a checkout that nobody has read, so it grants nothing. It sees no variable of the host's, and no
// file outside its project. What it asks of the host, such as a privilege or the Docker socket, is refused.
package compose

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"github.com/compose-spec/compose-go/v2/dotenv"
	"github.com/compose-spec/compose-go/v2/loader"
	"github.com/compose-spec/compose-go/v2/types"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/build"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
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

// Load reads a project. Its error names every refusal, each with its file and line.
func Load(ctx context.Context, opts Options) (*Project, error) {
	r, err := newReader(opts)
	if err != nil {
		return nil, err
	}
	model, err := r.load(ctx)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", opts.Files[0], err)
	}
	for _, name := range slices.Sorted(maps.Keys(model.Services)) {
		r.project.Services = append(r.project.Services, r.service(model, model.Services[name]))
	}
	if len(r.project.Services) == 0 {
		return nil, fmt.Errorf("%s: no service is turned on", opts.Files[0])
	}
	if err := errors.Join(r.refusals...); err != nil {
		return nil, err
	}
	return &r.project, nil
}

// A reader is one call of Load.
type reader struct {
	Options
	// dir is where relative paths start. It and Root are absolute, and have no links.
	dir      string
	sources  []source
	project  Project
	refusals []error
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
		r.sources = append(r.sources, source{file, text})
	}
	return r, nil
}

// load has compose-go merge, interpolate and check the files. It reads no other file that has not been checked.
func (r *reader) load(ctx context.Context) (*types.Project, error) {
	env, err := r.variables()
	if err != nil {
		return nil, err
	}
	details := types.ConfigDetails{WorkingDir: r.dir, Environment: env}
	for _, s := range r.sources {
		details.ConfigFiles = append(details.ConfigFiles, types.ConfigFile{Filename: s.name, Content: []byte(s.text)})
		if line := s.lineOf("include"); line > 0 {
			return nil, fmt.Errorf("%w: line %d: include; name each file with -f", ErrRefused, line)
		}
	}
	return loader.LoadWithContext(ctx, details, func(o *loader.Options) {
		o.SetProjectName("project", true)
		o.Profiles = r.Profiles
		o.SkipInclude, o.SkipResolveEnvironment, o.SkipResolveLabels = true, true, true
		o.ResourceLoaders = []loader.ResourceLoader{guard{r}}
	})
}

// variables returns those of the project's .env, under those that the caller passes.
func (r *reader) variables() (map[string]string, error) {
	env := map[string]string{}
	if err := r.readVariables(filepath.Join(r.dir, ".env"), "", r.Env, env); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf(".env: %w", err)
	}
	maps.Copy(env, r.Env)
	return env, nil
}

// readVariables adds a file's variables to env. Their values may refer to those of known.
func (r *reader) readVariables(path, format string, known, env map[string]string) error {
	text, err := r.readText(path)
	if err != nil {
		return err
	}
	return dotenv.ParseWithFormat(strings.NewReader(text), filepath.Base(path), env, func(name string) (string, bool) {
		if value, ok := known[name]; ok {
			return value, true
		}
		value, ok := env[name]
		return value, ok
	}, format)
}
