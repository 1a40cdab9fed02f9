package specfile

import (
	"fmt"
	"path/filepath"
	"strings"
	"time"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/engine/imageref"
	"github.com/sandbox/sandbox/snapshot"
)

// Spec is a [sandbox.Spec] as it is written in a file. A field is a pointer where its zero
// value must be told from its absence, as on a resume.
type Spec struct {
	Isolation          Isolation         `yaml:"isolation"`
	Persistence        *Persistence      `yaml:"persistence"`
	Name               string            `yaml:"name"`
	From               snapshot.ID       `yaml:"from"`
	FilesOnly          bool              `yaml:"filesOnly"`
	Mounts             []Mount           `yaml:"mounts"`
	Provider           string            `yaml:"provider"`
	Require            []sandbox.Feature `yaml:"require"`
	Image              string            `yaml:"image"`
	Pull               bool              `yaml:"pull"`
	Env                map[string]string `yaml:"env"`
	User               *string           `yaml:"user"`
	Dir                *string           `yaml:"dir"`
	Limits             Limits            `yaml:"limits"`
	GPUs               *Whole            `yaml:"gpus"`
	Lifetime           *Duration         `yaml:"lifetime"`
	IdleTimeout        *Duration         `yaml:"idleTimeout"`
	Outlive            *Duration         `yaml:"outlive"`
	Labels             map[string]string `yaml:"labels"`
	Egress             Egress            `yaml:"egress"`
	Binds              []Bind            `yaml:"binds"`
	AllowNewPrivileges *bool             `yaml:"allowNewPrivileges"`
}

// Limits are [sandbox.Limits] as they are written in a file.
type Limits struct {
	Memory    Size   `yaml:"memory"`
	CPUs      Amount `yaml:"cpus"`
	Processes Count  `yaml:"processes"`
	Disk      Size   `yaml:"disk"`
}

// Bind is a [sandbox.Bind] as it is written in a file.
type Bind struct {
	Host     string `yaml:"host"`
	Guest    string `yaml:"guest"`
	Writable bool   `yaml:"writable"`
	Sockets  bool   `yaml:"sockets"`
}

// Mount is a [sandbox.Mount] as it is written in a file.
type Mount struct {
	Path     string      `yaml:"path"`
	Snapshot snapshot.ID `yaml:"snapshot"`
	Volume   string      `yaml:"volume"`
}

// A versionedSpec is the whole of a spec file.
type versionedSpec struct {
	Version    Count     `yaml:"version"`
	Kubernetes []Cluster `yaml:"kubernetes"`
	Spec       `yaml:",inline"`
}

// LoadSpec reads a file that holds one spec, and perhaps the clusters to run it on.
func LoadSpec(path string) (sandbox.Spec, []Cluster, error) {
	var written versionedSpec
	if err := Load(path, &written); err != nil {
		return sandbox.Spec{}, nil, err
	}
	spec, err := written.In(filepath.Dir(path))
	if err != nil {
		return spec, nil, fmt.Errorf("%s: %w", path, err)
	}
	return spec, written.Kubernetes, nil
}

// In converts the spec of a file in dir, from which its relative host paths start.
func (s Spec) In(dir string) (spec sandbox.Spec, err error) {
	spec = sandbox.Spec{
		Isolation: sandbox.Isolation(s.Isolation), Provider: s.Provider,
		Name: s.Name, From: s.From, FilesOnly: s.FilesOnly,
		Labels: s.Labels, Image: imageIn(dir, s.Image), Pull: s.Pull, Env: s.Env, Limits: s.Limits.Convert(),
	}
	spec.User = valueOf(s.User, &spec.Reset, sandbox.ResetUser)
	spec.Dir = valueOf(s.Dir, &spec.Reset, sandbox.ResetDir)
	spec.GPUs = int(valueOf(s.GPUs, &spec.Reset, sandbox.ResetGPUs))
	spec.Lifetime = time.Duration(valueOf(s.Lifetime, &spec.Reset, sandbox.ResetLifetime))
	spec.IdleTimeout = time.Duration(valueOf(s.IdleTimeout, &spec.Reset, sandbox.ResetIdleTimeout))
	spec.Outlive = time.Duration(valueOf(s.Outlive, &spec.Reset, sandbox.ResetOutlive))
	spec.AllowNewPrivileges = valueOf(s.AllowNewPrivileges, &spec.Reset, sandbox.ResetNewPrivileges)
	if s.Persistence != nil {
		spec.Persistence = sandbox.Persistence(*s.Persistence)
		if spec.Persistence == sandbox.Ephemeral && s.Name != "" {
			return spec, fmt.Errorf("the name %.80q keeps the sandbox, so its persistence cannot be ephemeral", s.Name)
		}
	}
	if s.Binds != nil {
		spec.Binds = []sandbox.Bind{} // on a resume, an empty list takes them away
	}
	for _, feature := range s.Require {
		spec.Require = append(spec.Require, sandbox.Feature(strings.ToLower(string(feature))))
	}
	for _, mount := range s.Mounts {
		spec.Mounts = append(spec.Mounts, sandbox.Mount(mount))
	}
	for _, bind := range s.Binds {
		spec.Binds = append(spec.Binds, sandbox.Bind{
			Host: pathIn(dir, bind.Host), Guest: bind.Guest, Writable: bind.Writable, Sockets: bind.Sockets,
		})
	}
	spec.Egress, err = s.Egress.In(dir)
	return spec, err
}

// valueOf returns a key's value, or zero if it is absent. It adds field to reset if zero is what was written.
func valueOf[T comparable](written *T, reset *sandbox.Reset, field sandbox.Reset) T {
	var zero T
	if written == nil {
		return zero
	}
	if *written == zero {
		*reset |= field
	}
	return *written
}

// Convert returns the library's form of the limits.
func (l Limits) Convert() sandbox.Limits {
	return sandbox.Limits{Memory: int64(l.Memory), CPUs: float64(l.CPUs), Processes: int(l.Processes), Disk: int64(l.Disk)}
}

// pathIn returns path as seen from dir, unless path is empty or absolute.
func pathIn(dir, path string) string {
	if path == "" || filepath.IsAbs(path) {
		return path
	}
	return filepath.Join(dir, path)
}

// imageIn is like pathIn for the host path, if any, in an image reference.
func imageIn(dir, image string) string {
	ref, err := imageref.Parse(image)
	if err != nil {
		return image // the manager will say what is wrong
	}
	ref.Path = pathIn(dir, ref.Path)
	return ref.String()
}
