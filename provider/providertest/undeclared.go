package providertest

import (
	"errors"
	"os"
	"path/filepath"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/provider"
)

func (e *env) ask(spec sandbox.Spec) error {
	sb, err := e.manager.Create(e.ctx, e.complete(spec))
	if err == nil {
		return sb.Close()
	}
	return err
}

func asking(spec sandbox.Spec) func(*env) error { return func(e *env) error { return e.ask(spec) } }

// requests make use of each feature.
var requests = map[provider.Feature]func(*env) error{
	provider.OCIImages: func(e *env) error { return e.ask(sandbox.Spec{Image: "oci:" + e.TempDir()}) },
	provider.DirImages: func(e *env) error { return e.ask(sandbox.Spec{Image: "dir:" + e.TempDir()}) },
	provider.HostImage: asking(sandbox.Spec{Image: "host"}),
	provider.WasmImages: func(e *env) error {
		path := filepath.Join(e.TempDir(), "a.wasm")
		require.NoError(e, os.WriteFile(path, nil, 0o644))
		return e.ask(sandbox.Spec{Image: path})
	},
	provider.Subprocesses:  asking(sandbox.Spec{Require: []provider.Feature{provider.Subprocesses}}),
	provider.ProtectedInit: asking(sandbox.Spec{Require: []provider.Feature{provider.ProtectedInit}}),
	provider.CopyOnWrite:   asking(sandbox.Spec{Require: []provider.Feature{provider.CopyOnWrite}}),
	provider.DurableFiles:  asking(sandbox.Spec{Require: []provider.Feature{provider.DurableFiles}}),
	provider.ExactLayers:   asking(sandbox.Spec{Require: []provider.Feature{provider.ExactLayers}}),
	provider.ExactMetadata: asking(sandbox.Spec{Require: []provider.Feature{provider.ExactMetadata}}),
	provider.GPUs:          asking(sandbox.Spec{GPUs: 1}),
	provider.NewPrivileges: asking(sandbox.Spec{AllowNewPrivileges: true}),
	provider.MemoryLimit:   asking(sandbox.Spec{Limits: sandbox.Limits{Memory: 1 << 30}}),
	provider.CPULimit:      asking(sandbox.Spec{Limits: sandbox.Limits{CPUs: 1}}),
	provider.ProcessLimit:  asking(sandbox.Spec{Limits: sandbox.Limits{Processes: 100}}),
	provider.DiskLimit:     asking(sandbox.Spec{Limits: sandbox.Limits{Disk: 1 << 30}}),
	provider.Binds: func(e *env) error {
		return e.ask(sandbox.Spec{Binds: []sandbox.Bind{{Host: e.TempDir(), Guest: "/mnt"}}})
	},
	provider.Users: func(e *env) error {
		b := e.plain()
		assert.ErrorIs(e, b.refusal(sandbox.Cmd{Args: []string{"guest"}, User: "app"}), errors.ErrUnsupported)
		assert.ErrorIs(e, b.files.As("app").Mkdir(e.ctx, "/tmp/x", 0), errors.ErrUnsupported)
		return e.ask(sandbox.Spec{User: "app"})
	},
	provider.Terminals: func(e *env) error {
		return e.plain().refusal(sandbox.Cmd{Args: []string{"guest"}, Terminal: &sandbox.WindowSize{}})
	},
	provider.Signals: func(e *env) error {
		p, _ := e.plain().started(guest("hang", "sleep"))
		return p.Signal(e.ctx, sandbox.SIGTERM)
	},
	provider.Egress: func(e *env) error {
		policy := egress.Policy{Allow: []string{"api.test"}}
		assert.ErrorIs(e, e.plain().SetEgress(e.ctx, policy), errors.ErrUnsupported)
		return e.ask(sandbox.Spec{Egress: policy})
	},
	provider.Resize: func(e *env) error { return e.plain().Resize(e.ctx, sandbox.Limits{Memory: 1 << 30}) },
	provider.Growth: func(e *env) error {
		return e.create(sandbox.Spec{Limits: e.smallLimits()}).Resize(e.ctx, sandbox.Limits{Memory: 1 << 30})
	},
	provider.Ports: func(e *env) error { return e.plain().WaitForPort(e.ctx, 80) },
}

func (s *suite) undeclaredCases() (cases []testCase) {
	refused := func(name string, request func(*env) error) {
		cases = append(cases, needing(name, func(e *env) { assert.ErrorIs(e, request(e), errors.ErrUnsupported) }))
	}
	for feature, request := range requests {
		if !s.caps.Has(feature) {
			refused(string(feature), request)
		}
	}
	for more := s.caps.Persistence + 1; more <= provider.Memory; more++ {
		refused(more.String()+"-persistence", asking(sandbox.Spec{Persistence: more}))
		refused(more.String()+"-snapshot", func(e *env) error {
			opts := map[provider.Persistence]sandbox.SnapshotOptions{provider.Directory: {Dir: "/tmp"}, provider.Memory: withMemory}
			_, err := e.plain().Snapshot(e.ctx, opts[more])
			return err
		})
	}
	return cases
}
