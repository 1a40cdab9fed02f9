package providertest

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/snapshot"
)

var poolCases = []testCase{
	newCase("ClaimsRace", claimRace),
	newCase("EgressIsTheClaimsAlone", claimedEgress, provider.Egress),
	{"AClaimBindsAProjectInItsOwnNamespace", claimedProject, nil, provider.Filesystem},
	{"ClonesAreWarmAndApart", warmClones, []provider.Feature{provider.Ports}, provider.Memory},
}

// pool creates a pool, waits until it is ready, and closes it when the case ends.
func (e *env) pool(m *sandbox.Manager, cfg sandbox.PoolConfig) *sandbox.Pool {
	e.Helper()
	cfg.Spec = e.withDefaults(cfg.Spec)
	pool, err := m.NewPool(e.ctx, cfg)
	require.NoError(e, err)
	e.Cleanup(func() { assert.NoError(e, pool.Close()) })
	require.NoError(e, pool.Ready(e.ctx))
	return pool
}

// claim claims a sandbox, and closes it when the case ends.
func (e *env) claim(pool *sandbox.Pool, c sandbox.Claim) testSandbox {
	e.Helper()
	sb, err := pool.Claim(e.ctx, c)
	require.NoError(e, err)
	return e.wrap(sb)
}

// claimRace checks that concurrent claims each get a sandbox of their own, while an idle sandbox dies, claims are
// cancelled and the pool is updated.
func claimRace(e *env) {
	stateDir := testenv.TempDir(e)
	// The budget keeps a small machine from starting all of them at once.
	m := e.openWith(e.T, sandbox.Config{StateDir: stateDir, Budget: sandbox.Budget{Sandboxes: 5, Wait: true}})
	template := func(version string) sandbox.PoolConfig {
		return sandbox.PoolConfig{
			Min:      4,
			NoClones: true,
			Spec:     e.withDefaults(sandbox.Spec{Limits: e.smallLimits(), Env: map[string]string{"TEMPLATE": version}}),
		}
	}
	pool := e.pool(m, template("old"))
	idle, err := m.List(e.ctx, nil)
	require.NoError(e, err)
	require.Len(e, idle, 4)
	for _, pid := range slices.Backward(testenv.ProcessesOf(idle[0].ID)) {
		testenv.Kill(pid)
	}

	var seen sync.Map
	var updated atomic.Bool
	var claims sync.WaitGroup
	count := e.scaled(12, 64)
	for i := range count {
		if i == count/2 {
			e.eventually("the first claims are served", func() bool { return pool.Stats().Hits >= 3 })
			require.NoError(e, pool.Update(e.ctx, template("new")))
			updated.Store(true)
		}
		claims.Go(func() {
			ctx, cancel := context.WithCancel(e.ctx)
			defer cancel()
			if i%4 == 3 {
				time.AfterFunc(time.Duration(i)*time.Millisecond/4, cancel)
			}
			own := fmt.Sprint(i)
			mustBeNew := updated.Load()
			sb, err := pool.Claim(ctx, sandbox.Claim{Env: map[string]string{"OWN": own}, Labels: map[string]string{"own": own}})
			if err != nil {
				assert.True(e, i%4 == 3 && errors.Is(err, context.Canceled), err)
				return
			}
			defer func() { assert.NoError(e, sb.Close()) }()
			_, again := seen.LoadOrStore(sb.Info().ID, i)
			assert.False(e, again)
			assert.Equal(e, []sandbox.Sandbox{sb}, m.Find(map[string]string{"own": own}))
			_, err = sb.Exec(e.ctx, guest("append", "/tmp/owner", own))
			owner, readErr := sb.Files().ReadFile(e.ctx, "/tmp/owner")
			result, envErr := sb.Exec(e.ctx, guest("env"))
			assert.NoError(e, errors.Join(err, readErr, envErr))
			assert.Equal(e, own, string(owner))
			assert.Contains(e, strings.Fields(string(result.Stdout)), "OWN="+own)
			if mustBeNew {
				assert.Contains(e, string(result.Stdout), "TEMPLATE=new")
			}
		})
	}
	claims.Wait()
	e.eventually("the pool is full again", func() bool { return pool.Stats().Idle == 4 })
	require.NoError(e, pool.Close())
	assert.Empty(e, testenv.Leftovers(e, stateDir))
}

// claimedEgress checks that a claimed sandbox has the claim's egress policy, and nothing of the warm-up's.
func claimedEgress(e *env) {
	mock, _ := e.startEchoServer()
	only := func(host string) egress.Policy {
		return egress.Policy{Allow: []string{host}, Routes: mock.Routes(), Secrets: secretFor(host)}
	}
	pool := e.pool(e.manager, sandbox.PoolConfig{
		Min: 2, Spec: sandbox.Spec{Image: e.fetchImage(mock), Limits: e.smallLimits(), Egress: only("cdn.test")},
		WarmUp: func(ctx context.Context, sb sandbox.Sandbox) error {
			result, err := sb.Exec(ctx, fetch("https://cdn.test"))
			if err != nil {
				return err
			}
			if !strings.HasPrefix(string(result.Stdout), "200 ") {
				return fmt.Errorf("the warm-up got %q, %q", result.Stdout, result.Stderr)
			}
			return nil
		},
	})
	bare := e.claim(pool, sandbox.Claim{})
	allowed := e.claim(pool, sandbox.Claim{Egress: only("api.test")})
	require.NoError(e, pool.Close())
	assert.Contains(e, allowed.output(fetch("https://api.test")), "200 api.test")
	for _, denied := range []string{
		bare.output(fetch("http://cdn.test")), bare.output(fetch("http://api.test")),
		allowed.output(fetch("http://cdn.test")),
	} {
		assert.Contains(e, denied, "403 sandbox")
	}
}

// writeOnWarmUp returns a warm-up function that writes text to path.
func writeOnWarmUp(path, text string) func(context.Context, sandbox.Sandbox) error {
	return func(ctx context.Context, sb sandbox.Sandbox) error {
		return sb.Files().WriteFile(ctx, path, []byte(text), 0)
	}
}

// claimedProject checks that a claim mounts from its own namespace, and that its save includes the pool's files.
func claimedProject(e *env) {
	source := e.create(sandbox.Spec{Limits: e.smallLimits()})
	source.write("/tools/tool", "the pool's")
	source.write("/base", "the pool's")
	pool := e.pool(e.manager, sandbox.PoolConfig{Min: 1, WarmUp: writeOnWarmUp("/warm", "warm"), Spec: sandbox.Spec{
		Persistence: sandbox.Filesystem, Limits: e.smallLimits(), Dir: "/project/src",
		From:   source.snapshot(sandbox.SnapshotOptions{}),
		Mounts: []sandbox.Mount{{Path: "/opt", Snapshot: source.snapshotDir("/tools")}},
	}})
	tenant, err := e.manager.In("alice")
	require.NoError(e, err)
	store, err := tenant.Snapshots()
	require.NoError(e, err)
	dir := e.TempDir()
	require.NoError(e, os.WriteFile(filepath.Join(dir, "main"), []byte("hers"), 0o644))
	project, err := store.Save(e.ctx, dir, snapshot.SaveOptions{})
	require.NoError(e, err)

	claim := sandbox.Claim{
		Name:   "job",
		Mounts: []sandbox.Mount{{Path: "/project/out", Volume: "out"}, {Path: "/project", Snapshot: project}},
	}
	_, err = pool.Claim(e.ctx, claim)
	assert.ErrorIs(e, err, sandbox.ErrNotFound, "the project is not in the pool's namespace")
	claim.Namespace = "alice"
	b := e.claim(pool, claim)
	require.NoError(e, pool.Close())
	assert.Equal(e, "hers", b.output(guest("cat", "../main")))
	b.write("/project/out/result", "result")
	b.write("/opt/added", "added")
	_, err = e.manager.Collect(e.ctx)
	require.NoError(e, err)
	require.NoError(e, b.Pause(e.ctx))

	b = e.resume(tenant, "job", sandbox.Spec{})
	for path, want := range map[string]string{
		"/base":               "the pool's",
		"/opt/tool":           "the pool's",
		"/warm":               "warm",
		"/opt/added":          "added",
		"/project/main":       "hers",
		"/project/out/result": "result",
	} {
		assert.Equal(e, want, b.read(path))
	}
}

// warmClones checks that a pool's clones have the warm-up's processes, with separate files and random numbers.
func warmClones(e *env) {
	before := e.snapshotCount()
	warmUp := func(ctx context.Context, sb sandbox.Sandbox) error {
		cmd := guest("tally", fmt.Sprint("127.0.0.1:", tallyPort))
		if _, err := sb.Start(ctx, cmd); err != nil {
			return err
		}
		if err := sb.WaitForPort(ctx, tallyPort); err != nil {
			return err
		}
		return sb.Files().WriteFile(ctx, "/tmp/own", []byte("shared"), 0)
	}
	pool := e.pool(e.manager, sandbox.PoolConfig{Min: 2, Spec: sandbox.Spec{Limits: e.smallLimits()}, WarmUp: warmUp})
	assert.Equal(e, 1, pool.Stats().Clones, "a clone is always tried")
	all := []testSandbox{e.claim(pool, sandbox.Claim{}), e.claim(pool, sandbox.Claim{})}
	require.NoError(e, pool.Close())
	assert.Equal(e, before, e.snapshotCount())
	for _, b := range all {
		assert.Equal(e, 2, b.askTally().count)
	}
	assert.NotEqual(e, all[0].output(guest("random")), all[1].output(guest("random")))
	e.assertFilesAreSeparate(all, "/tmp/own")
}
