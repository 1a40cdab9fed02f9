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
	Kubernetes  []Cluster           `yaml:"kubernetes"`

	// dir is the directory of the file, from which relative paths start.
	dir string
}

// TLS names the PEM files of a certificate and its private key.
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

// A Pool is a [sandbox.PoolConfig] whose warm-up is a shell command.
type Pool struct {
	Min    Whole  `yaml:"min"`
	Max    Whole  `yaml:"max"`
	WarmUp string `yaml:"warmUp"`
}

// A Ceiling is what clients may ask for in addition to what their templates allow.
type Ceiling struct {
	Allow    []string `yaml:"allow"`
	AllowAll bool     `yaml:"allowAll"`
	Images   []string `yaml:"images"`
	Memory   Size     `yaml:"memory"`
	CPUs     Amount   `yaml:"cpus"`
}

// TenantLimits bound what the holder of one API key may use.
type TenantLimits struct {
	Sandboxes Count    `yaml:"sandboxes"`
	Snapshots Count    `yaml:"snapshots"`
	Volumes   Count    `yaml:"volumes"`
	Templates Count    `yaml:"templates"`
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

// LoadServer reads a server file.
func LoadServer(path string) (Server, error) {
	var s Server
	if err := Load(path, &s); err != nil {
		return Server{}, err
	}
	s.dir = filepath.Dir(path)
	s.TLS = TLS{Cert: pathIn(s.dir, s.TLS.Cert), Key: pathIn(s.dir, s.TLS.Key)}
	return s, nil
}

// Template returns the spec and the pool of the named template.
func (s Server) Template(name string) (sandbox.Spec, sandbox.PoolConfig, error) {
	t := s.Templates[name]
	pool, err := t.Pool.convert()
	if err != nil {
		return sandbox.Spec{}, pool, fmt.Errorf("template %q: %w", name, err)
	}
	spec, err := t.In(s.dir)
	if err != nil {
		return spec, pool, fmt.Errorf("template %q: %w", name, err)
	}
	return spec, pool, nil
}

// convert returns the library's form of the pool.
func (p Pool) convert() (sandbox.PoolConfig, error) {
	pool := sandbox.PoolConfig{Min: int(p.Min), Max: int(p.Max)}
	if p.WarmUp == "" {
		return pool, nil
	}
	if pool.Min == 0 && pool.Max == 0 {
		return pool, errors.New("a warmUp needs a pool with a min or a max")
	}
	pool.WarmUp = p.runWarmUp
	return pool, nil
}

// runWarmUp runs the pool's shell command in sb, and fails unless the command succeeds.
func (p Pool) runWarmUp(ctx context.Context, sb sandbox.Sandbox) error {
	cmd := sandbox.Cmd{Args: []string{"sh", "-c", p.WarmUp}, Timeout: time.Hour, MaxCapture: 2048}
	result, err := sb.Exec(ctx, cmd)
	if err != nil {
		return err
	}
	if result.ExitCode != 0 {
		return fmt.Errorf("the warmUp command exited with %d: %q", result.ExitCode, result.Stderr)
	}
	return nil
}

// Key reads a tenant's API key from the variable or the file that the server file names.
func (s Server) Key(ctx context.Context, tenant string) (string, error) {
	written := s.Keys[tenant]
	secret := egress.Secret{Name: "key"}
	switch {
	case (written.FromEnv == "") == (written.FromFile == ""):
		return "", fmt.Errorf("the key of %q needs either fromEnv or fromFile", tenant)
	case written.FromEnv != "":
		secret.Source = egress.Env(written.FromEnv)
	default:
		secret.Source = egress.File(pathIn(s.dir, written.FromFile))
	}
	key, err := secret.Value(ctx)
	if err != nil {
		return "", fmt.Errorf("the key of %q: %w", tenant, err)
	}
	return key, nil
}

// Convert returns the library's form of the budget.
func (b Budget) Convert() sandbox.Budget {
	overcommit := float64(b.Overcommit)
	if overcommit == sandbox.Unlimited {
		overcommit = math.Inf(1)
	}
	return sandbox.Budget{
		Sandboxes: max(0, int(b.Sandboxes)), Memory: int64(b.Memory), CPUs: max(0, float64(b.CPUs)),
		Overcommit: overcommit,
	}
}
