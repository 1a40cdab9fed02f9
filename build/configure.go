package build

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"

	"github.com/sandbox/sandbox"
)

// configure obeys an instruction that changes only the image's configuration, or the variables.
func (b *builder) configure(s *stage, command instructions.Command) error {
	config := &s.image.Config
	switch c := command.(type) {
	case *instructions.ArgCommand:
		return b.declareArgs(s, c)
	case *instructions.EnvCommand:
		for _, pair := range c.Env {
			s.setEnv(pair.Key, pair.Value)
		}
	case *instructions.LabelCommand:
		for _, pair := range c.Labels {
			put(&config.Labels, pair.Key, pair.Value)
		}
	case *instructions.CmdCommand:
		config.Cmd = s.withShell(c.ShellDependantCmdLine)
		s.hasOwnCmd = true
	case *instructions.EntrypointCommand:
		config.Entrypoint = s.withShell(c.ShellDependantCmdLine)
		if !s.hasOwnCmd {
			config.Cmd = nil
		}
	case *instructions.ExposeCommand:
		return b.expose(s, c.Ports)
	case *instructions.VolumeCommand:
		for _, volume := range c.Volumes {
			if volume == "" {
				return fmt.Errorf("%w: a volume has no path", sandbox.ErrInvalid)
			}
			put(&config.Volumes, volume, struct{}{})
		}
	case *instructions.UserCommand:
		config.User = c.User
	case *instructions.ShellCommand:
		config.Shell = c.Shell
	case *instructions.HealthCheckCommand:
		config.Healthcheck = c.Health
	case *instructions.StopSignalCommand:
		config.StopSignal = c.Signal
	case *instructions.OnbuildCommand:
		config.OnBuild = append(config.OnBuild, c.Expression)
	case *instructions.MaintainerCommand:
		s.image.Author = c.Maintainer
	default:
		return unsupported("the instruction %s", command.Name())
	}
	return nil
}

// put sets a key of a map, and makes the map if need be.
func put[V any](m *map[string]V, key string, value V) {
	if *m == nil {
		*m = map[string]V{}
	}
	(*m)[key] = value
}

// withShell returns the arguments of a command in either of its two forms.
func (s *stage) withShell(line instructions.ShellDependantCmdLine) []string {
	if !line.PrependShell {
		return line.CmdLine
	}
	program := s.image.Config.Shell
	if len(program) == 0 {
		program = []string{"/bin/sh", "-c"}
	}
	return append(slices.Clone(program), strings.Join(line.CmdLine, " "))
}

var portsPattern = regexp.MustCompile(`^(?:.*:)?(\d+)(?:-(\d+))?(?:/(tcp|udp|sctp))?$`)

// expose obeys EXPOSE, each of whose words is PORT[-PORT][/PROTOCOL].
func (b *builder) expose(s *stage, words []string) error {
	for _, word := range words {
		expanded, err := b.expander(s)(word)
		if err != nil {
			return err
		}
		for text := range strings.FieldsSeq(expanded) {
			match := portsPattern.FindStringSubmatch(strings.ToLower(text))
			if match == nil {
				return fmt.Errorf("%w: %.40q is not PORT[-PORT][/PROTOCOL]", sandbox.ErrInvalid, text)
			}
			first, firstErr := strconv.ParseUint(match[1], 10, 16)
			last, lastErr := strconv.ParseUint(cmp.Or(match[2], match[1]), 10, 16)
			if firstErr != nil || lastErr != nil || last < first {
				return fmt.Errorf("%w: %.40q is no range of ports", sandbox.ErrInvalid, text)
			}
			if b.expanded += int(last - first); b.expanded > maxExpanded {
				return fmt.Errorf("%w: there are too many ports", sandbox.ErrLimit)
			}
			for port := first; port <= last; port++ {
				put(&s.image.Config.ExposedPorts, fmt.Sprint(port, "/", cmp.Or(match[3], "tcp")), struct{}{})
			}
		}
	}
	return nil
}
