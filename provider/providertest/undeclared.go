package providertest

import (
	"errors"
	"os"
	"path/filepath"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/provider"
)

// tryCreate creates a sandbox and closes it at once, and returns the first error.
func (e *env) tryCreate(spec sandbox.Spec) error {
	sb, err := e.manager.Create(e.ctx, e.withDefaults(spec))
	if err != nil {
		return err
	}
	return sb.Close()
}

// creating returns a request that tries to create a sandbox from spec.
func creating(spec sandbox.Spec) func(*env) error {
	return func(e *env) error { return e.tryCreate(spec) }
}

// requests has, for each feature, a function that tries to use the feature.
var requests = map[provider.Feature]func(*env) error{
	provider.OCIImages: func(e *env) error { return e.tryCreate(sandbox.Spec{Image: "oci:" + e.TempDir()}) },
	provider.DirImages: func(e *env) error { return e.tryCreate(sandbox.Spec{Image: "dir:" + e.TempDir()}) },
	provider.HostImage: creating(sandbox.Spec{Image: "host"}),
	provider.WasmImages: func(e *env) error {
		path := filepath.Join(e.TempDir(), "a.wasm")
		require.NoError(e, os.WriteFile(path, nil, 0o644))
		return e.tryCreate(sandbox.Spec{Image: path})
	},
	provider.Subprocesses:       creating(sandbox.Spec{Require: []provider.Feature{provider.Subprocesses}}),
	provider.ProtectedInit:      creating(sandbox.Spec{Require: []provider.Feature{provider.ProtectedInit}}),
	provider.CopyOnWrite:        creating(sandbox.Spec{Require: []provider.Feature{provider.CopyOnWrite}}),
	provider.DurableFiles:       creating(sandbox.Spec{Require: []provider.Feature{provider.DurableFiles}}),
	provider.ExactLayers:        creating(sandbox.Spec{Require: []provider.Feature{provider.ExactLayers}}),
	provider.ExactMetadata:      creating(sandbox.Spec{Require: []provider.Feature{provider.ExactMetadata}}),
	provider.ExtendedAttributes: creating(sandbox.Spec{Require: []provider.Feature{provider.ExtendedAttributes}}),
	provider.VisibleLimits:      creating(sandbox.Spec{Require: []provider.Feature{provider.VisibleLimits}}),
	provider.LinuxKernel:        creating(sandbox.Spec{Require: []provider.Feature{provider.LinuxKernel}}),
	provider.BindEvents:         creating(sandbox.Spec{Require: []provider.Feature{provider.BindEvents}}),
	provider.LazyMemory:         creating(sandbox.Spec{Require: []provider.Feature{provider.LazyMemory}}),
	provider.Containers:         creating(sandbox.Spec{Require: []provider.Feature{provider.Containers}}),
	provider.GPUs:               creating(sandbox.Spec{GPUs: 1}),
	provider.NewPrivileges:      creating(sandbox.Spec{AllowNewPrivileges: true}),
	provider.MemoryLimit:        creating(sandbox.Spec{Limits: sandbox.Limits{Memory: 1 << 30}}),
	provider.CPULimit:           creating(sandbox.Spec{Limits: sandbox.Limits{CPUs: 1}}),
	provider.ProcessLimit:       creating(sandbox.Spec{Limits: sandbox.Limits{Processes: 100}}),
	provider.DiskLimit:          creating(sandbox.Spec{Limits: sandbox.Limits{Disk: 1 << 30}}),
	provider.Binds: func(e *env) error {
		return e.tryCreate(sandbox.Spec{Binds: []sandbox.Bind{{Host: e.TempDir(), Guest: "/mnt"}}})
	},
	provider.BindSockets: func(e *env) error {
		return e.tryCreate(sandbox.Spec{Binds: []sandbox.Bind{{Host: e.TempDir(), Guest: "/mnt", Sockets: true}}})
	},
	provider.Users: func(e *env) error {
		b := e.createDefault()
		assert.ErrorIs(e, b.execError(sandbox.Cmd{Args: []string{"guest"}, User: "app"}), errors.ErrUnsupported)
		assert.ErrorIs(e, b.files.As("app").Mkdir(e.ctx, "/tmp/x", 0), errors.ErrUnsupported)
		return e.tryCreate(sandbox.Spec{User: "app"})
	},
	provider.Terminals: func(e *env) error {
		return e.createDefault().execError(sandbox.Cmd{Args: []string{"guest"}, Terminal: &sandbox.WindowSize{}})
	},
	provider.Signals: func(e *env) error {
		p, _ := e.createDefault().startAndAwait(guest("hang", "sleep"))
		return p.Signal(e.ctx, sandbox.SIGTERM)
	},
	provider.Egress: func(e *env) error {
		policy := egress.Policy{Allow: []string{"api.test"}}
		assert.ErrorIs(e, e.createDefault().SetEgress(e.ctx, policy), errors.ErrUnsupported)
		return e.tryCreate(sandbox.Spec{Egress: policy})
	},
	provider.Resize: func(e *env) error { return e.createDefault().Resize(e.ctx, sandbox.Limits{Memory: 1 << 30}) },
	provider.Growth: func(e *env) error {
		return e.create(sandbox.Spec{Limits: e.smallLimits()}).Resize(e.ctx, sandbox.Limits{Memory: 1 << 30})
	},
	provider.Outlive: creating(sandbox.Spec{Persistence: sandbox.Directory, Outlive: time.Minute}),
	provider.Ports:   func(e *env) error { return e.createDefault().WaitForPort(e.ctx, 80) },
}

// undeclaredCases returns a case for each feature and level of persistence that the engine does not declare. Each
// case checks that a request is refused.
func (s *suite) undeclaredCases() (cases []testCase) {
	refused := func(name string, request func(*env) error) {
		cases = append(cases, newCase(name, func(e *env) { assert.ErrorIs(e, request(e), errors.ErrUnsupported) }))
	}
	for feature, request := range requests {
		if !s.caps.Has(feature) {
			refused(string(feature), request)
		}
	}
	for more := s.caps.Persistence + 1; more <= provider.Memory; more++ {
		refused(more.String()+"-persistence", creating(sandbox.Spec{Persistence: more}))
		refused(more.String()+"-snapshot", func(e *env) error {
			opts := map[provider.Persistence]sandbox.SnapshotOptions{
				provider.Directory: {Dir: "/tmp"},
				provider.Memory:    memorySnapshot,
			}
			_, err := e.createDefault().Snapshot(e.ctx, opts[more])
			return err
		})
	}
	return cases
}
