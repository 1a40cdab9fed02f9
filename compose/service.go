package compose

import (
	"cmp"
	"errors"
	"io/fs"
	"maps"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/compose-spec/compose-go/v2/types"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/build"
	"github.com/sandbox/sandbox/internal/engine/imageref"
)

// service converts one service. It notes refusals in r.
func (r *reader) service(model *types.Project, config types.ServiceConfig) Service {
	s := Service{Member: sandbox.Member{Name: config.Name, Args: config.Command, Health: healthOf(config.HealthCheck)}}
	s.Spec = sandbox.Spec{User: config.User, Dir: config.WorkingDir, Limits: limitsOf(config)}
	s.Spec.Env = r.environment(model, config)
	if config.Entrypoint != nil { // which also drops the image's command
		s.Cmd.Args = slices.Concat(config.Entrypoint, config.Command)
		if len(s.Cmd.Args) == 0 {
			r.refuse(config.Name, "it leaves the service with no command", "entrypoint")
		}
	}
	s.Cmd.OpenStdin = config.StdinOpen || config.Tty // so that a shell waits, as it would under Docker
	r.checkKeys(config)
	r.readImage(&s, model, config)
	r.readOrder(&s, model, config)
	r.readNetworks(&s, model, config)
	if config.Name != r.Workspace {
		r.readMounts(&s, model, config)
		r.readPorts(&s, config)
	}
	return s
}

// environment returns the variables of a service's files, under its own. One that has no value is left unset.
func (r *reader) environment(model *types.Project, s types.ServiceConfig) map[string]string {
	env := map[string]string{}
	for i, file := range s.EnvFiles {
		err := r.readVariables(file.Path, file.Format, model.Environment, env)
		if err != nil && (bool(file.Required) || !errors.Is(err, fs.ErrNotExist)) {
			r.refuse(s.Name, err, "env_file", i)
		}
	}
	maps.Copy(env, valuesOf(s.Environment, model.Environment))
	return env
}

func valuesOf(variables types.MappingWithEquals, known map[string]string) map[string]string {
	values := map[string]string{}
	for name, value := range variables {
		if value != nil {
			values[name] = *value
		} else if passed, ok := known[name]; ok {
			values[name] = passed
		}
	}
	return values
}

func limitsOf(s types.ServiceConfig) sandbox.Limits {
	limits := sandbox.Limits{Memory: int64(s.MemLimit), CPUs: float64(s.CPUS), Processes: int(s.PidsLimit)}
	if s.Deploy != nil && s.Deploy.Resources.Limits != nil {
		asked := s.Deploy.Resources.Limits
		limits.Memory = cmp.Or(limits.Memory, int64(asked.MemoryBytes))
		limits.CPUs = cmp.Or(limits.CPUs, float64(asked.NanoCPUs))
		limits.Processes = cmp.Or(limits.Processes, int(asked.Pids))
	}
	return limits
}

// healthOf returns nil if the image's own check is to be used.
func healthOf(check *types.HealthCheckConfig) *sandbox.Health {
	switch {
	case check == nil, !check.Disable && len(check.Test) == 0:
		return nil
	case check.Disable, check.Test[0] == "NONE":
		return &sandbox.Health{}
	}
	duration := func(d *types.Duration) time.Duration { return time.Duration(*cmp.Or(d, new(types.Duration))) }
	health := &sandbox.Health{
		Args: check.Test[1:], Timeout: duration(check.Timeout), Interval: duration(check.Interval),
		StartPeriod: duration(check.StartPeriod), Retries: int(min(*cmp.Or(check.Retries, new(uint64)), 1<<20)),
	}
	if check.Test[0] == "CMD-SHELL" {
		health.Args = []string{"/bin/sh", "-c", strings.Join(health.Args, " ")}
	}
	return health
}

// buildOf returns how a service's image is built, by itself or by another that gives it the same name, or nil.
func buildOf(model *types.Project, s types.ServiceConfig) *types.BuildConfig {
	if s.Build != nil {
		return s.Build
	}
	for _, name := range slices.Sorted(maps.Keys(model.Services)) {
		other := model.Services[name]
		if other.Build != nil && strings.TrimSuffix(other.Image, ":latest") == strings.TrimSuffix(s.Image, ":latest") {
			return other.Build
		}
	}
	return nil
}

func (r *reader) readImage(s *Service, model *types.Project, config types.ServiceConfig) {
	b := buildOf(model, config)
	if b == nil {
		s.Image = config.Image
		if ref, err := imageref.Parse(s.Image); err != nil || ref.Kind != imageref.Registry && ref.Kind != imageref.Built {
			r.refuse(s.Name, "it is not a registry's image, and not built:NAME", "image")
		}
		return
	}
	isRemote := strings.Contains(b.Context, "://") || strings.HasPrefix(b.Context, "git@") ||
		strings.HasPrefix(b.Context, "github.com/")
	switch {
	case b.Privileged, len(b.Entitlements) > 0, b.Network == "host", len(b.SSH) > 0:
		r.refuse(s.Name, "it asks for a privilege, or for the host's network or SSH agent", "build")
	case len(b.AdditionalContexts)+len(b.Secrets) > 0, isRemote:
		r.refuse(s.Name, "further contexts, remote ones and secrets are not supported", "build")
	}
	s.Build = build.Options{Target: b.Target, Args: valuesOf(b.Args, r.Env)}
	var contextErr, fileErr error
	s.Build.Context, contextErr = r.resolve(b.Context)
	switch {
	case b.DockerfileInline != "":
		s.Build.File, s.Build.Dockerfile = s.Name, []byte(b.DockerfileInline)
	case filepath.IsAbs(b.Dockerfile):
		s.Build.File, fileErr = r.resolve(b.Dockerfile)
	default:
		s.Build.File, fileErr = r.resolve(filepath.Join(b.Context, cmp.Or(b.Dockerfile, "Dockerfile")))
	}
	if err := cmp.Or(contextErr, fileErr); err != nil {
		r.refuse(s.Name, err, "build")
	}
}

// readOrder sets whom a service waits for, and whether others wait for it to end.
func (r *reader) readOrder(s *Service, model *types.Project, config types.ServiceConfig) {
	for _, name := range slices.Sorted(maps.Keys(config.DependsOn)) {
		switch _, isOn := model.Services[name]; {
		case !isOn: // compose-go has refused that unless the dependency is optional
		case config.DependsOn[name].Condition == types.ServiceConditionStarted:
			s.After = append(s.After, name)
		default:
			s.Needs = append(s.Needs, name)
		}
	}
	for _, other := range model.Services {
		s.RunsOnce = s.RunsOnce || other.DependsOn[s.Name].Condition == types.ServiceConditionCompletedSuccessfully
	}
}

func (r *reader) readPorts(s *Service, config types.ServiceConfig) {
	for i, port := range config.Ports {
		first, _, _ := strings.Cut(port.Published, "-")
		host, _ := strconv.Atoi(first) // without one, any will do
		if port.Protocol != "tcp" && port.Protocol != "" {
			r.leaveOut(s.Name, "only TCP is published", "ports", i)
			continue
		}
		published := Port{host, int(port.Target)}
		if !slices.Contains(s.Ports, published) { // a file may list it for several of the host's addresses
			s.Ports = append(s.Ports, published)
		}
	}
}
