package specfile

import (
	"context"
	"errors"
	"fmt"
	"math"
	"path/filepath"
	"time"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/egress"
)

// Server is the configuration of `sandbox serve`, as it is written in a file.
type Server struct {
	Version     Count               `yaml:"version"`
	Listen      string              `yaml:"listen"`
	Domain      string              `yaml:"domain"`
	PublicPorts bool                `yaml:"publicPorts"`
	TLS         TLS                 `yaml:"tls"`
	Keys        map[string]Key      `yaml:"keys"`
	Templates   map[string]Template `yaml:"templates"`
	Ceiling     Ceiling             `yaml:"ceiling"`
	Limits      TenantLimits        `yaml:"limits"`
	Budget      Budget              `yaml:"budget"`

	// dir is the file's, from which its relative paths start.
	dir string
}

// TLS names two files in PEM.
type TLS struct {
	Cert string `yaml:"cert"`
	Key  string `yaml:"key"`
}

// A Key says where a tenant's API key is.
type Key struct {
	FromEnv  string `yaml:"fromEnv"`
	FromFile string `yaml:"fromFile"`
}

// A Template is a spec, with a pool.
type Template struct {
	Spec `yaml:",inline"`
	Pool Pool `yaml:"pool"`
}

// Pool is a [sandbox.PoolConfig] whose warm-up is a shell's command.
type Pool struct {
	Min    Whole  `yaml:"min"`
	Max    Whole  `yaml:"max"`
	WarmUp string `yaml:"warmUp"`
}

// Ceiling is what clients may ask for beyond their templates.
type Ceiling struct {
	Allow    []string `yaml:"allow"`
	AllowAll bool     `yaml:"allowAll"`
	Memory   Size     `yaml:"memory"`
	CPUs     Amount   `yaml:"cpus"`
}

// TenantLimits bound each key.
type TenantLimits struct {
	Sandboxes Count    `yaml:"sandboxes"`
	Snapshots Count    `yaml:"snapshots"`
	Volumes   Count    `yaml:"volumes"`
	Timeout   Duration `yaml:"timeout"`
	Upload    Size     `yaml:"upload"`
	Disk      Size     `yaml:"disk"`
	Requests  Count    `yaml:"requests"`
}

// Budget is a [sandbox.Budget] as it is written in a file.
type Budget struct {
	Sandboxes  Count  `yaml:"sandboxes"`
	Memory     Size   `yaml:"memory"`
	CPUs       Amount `yaml:"cpus"`
	Overcommit Amount `yaml:"overcommit"`
}

// LoadServer reads a configuration file.
func LoadServer(path string) (s Server, _ error) {
	err := Load(path, &s)
	s.dir = filepath.Dir(path)
	s.TLS = TLS{pathIn(s.dir, s.TLS.Cert), pathIn(s.dir, s.TLS.Key)}
	return s, err
}

// Template converts one of the file's.
func (s Server) Template(name string) (sandbox.Spec, sandbox.PoolConfig, error) {
	t := s.Templates[name]
	spec, err := t.In(s.dir)
	pool := sandbox.PoolConfig{Min: int(t.Pool.Min), Max: int(t.Pool.Max)}
	if t.Pool.WarmUp != "" && pool.Min|pool.Max == 0 {
		err = errors.New("a warmUp needs a pool with a min or a max")
	}
	if t.Pool.WarmUp != "" {
		pool.WarmUp = func(ctx context.Context, sb sandbox.Sandbox) error {
			result, err := sb.Exec(ctx, sandbox.Cmd{Args: []string{"sh", "-c", t.Pool.WarmUp}, Timeout: time.Hour, MaxCapture: 2048})
			if err == nil && result.ExitCode != 0 {
				err = fmt.Errorf("it exited with %d: %q", result.ExitCode, result.Stderr)
			}
			return err
		}
	}
	if err != nil {
		err = fmt.Errorf("template %q: %w", name, err)
	}
	return spec, pool, err
}

// Key reads a tenant's.
func (s Server) Key(ctx context.Context, tenant string) (key string, err error) {
	switch k := s.Keys[tenant]; {
	case (k.FromEnv == "") == (k.FromFile == ""):
		err = errors.New("it needs either fromEnv or fromFile")
	case k.FromEnv != "":
		key, err = egress.Secret{Name: "key", Source: egress.Env(k.FromEnv)}.Value(ctx)
	default:
		key, err = egress.Secret{Name: "key", Source: egress.File(pathIn(s.dir, k.FromFile))}.Value(ctx)
	}
	if err != nil {
		return "", fmt.Errorf("the key of %q: %w", tenant, err)
	}
	return key, nil
}

// Convert returns the library's form.
func (b Budget) Convert() sandbox.Budget {
	overcommit := float64(b.Overcommit)
	if overcommit == sandbox.Unlimited {
		overcommit = math.Inf(1)
	}
	return sandbox.Budget{Sandboxes: max(0, int(b.Sandboxes)), Memory: int64(b.Memory), CPUs: max(0, float64(b.CPUs)), Overcommit: overcommit}
}
