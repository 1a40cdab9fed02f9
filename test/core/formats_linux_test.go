package core_test

import (
	"bytes"
	"context"
	"crypto"
	"crypto/ed25519"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/audit"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/snapshot"
	"github.com/sandbox/sandbox/wasm"
)

// A remembering engine is wasm with a memory of one file, since a real engine's resumes only on its own machine.
type remembering struct {
	provider.Provider
	provider.Salvager
	resumed []string
	// duringCheckpoint, if set, is called while the memory is being written.
	duringCheckpoint func()
}

func (r *remembering) Probe(ctx context.Context, dirs provider.Dirs) (provider.Capabilities, error) {
	caps, err := r.Provider.Probe(ctx, dirs)
	caps.Persistence = provider.Memory
	return caps, err
}

func (r *remembering) Start(ctx context.Context, cfg provider.Config) (provider.Instance, error) {
	if resume := cfg.Resume; resume != nil {
		disk := filepath.Join(cfg.Dirs.Work, "disk")
		check(resume.WriteDisk(ctx, disk))
		r.resumed = []string{resume.Needs["need"], string(resume.State), string(must(os.ReadFile(resume.Dir + "/pages"))),
			string(must(os.ReadFile(disk)))}
	}
	guest, err := r.Provider.Start(ctx, cfg)
	if err != nil {
		return nil, err
	}
	if cfg.Resume != nil {
		for i, m := range cfg.Resume.Mounts {
			check(guest.(provider.Saver).Mount(ctx, i+1, m))
		}
		check(guest.(provider.Saver).Freeze(ctx))
	}
	return rememberingGuest{guest, guest.(provider.Saver), guest.(provider.Networker), r, cfg.Dirs.Work}, nil
}

type rememberingGuest struct {
	provider.Instance
	provider.Saver
	provider.Networker
	engine *remembering
	work   string
}

func (g rememberingGuest) Checkpoint(_ context.Context, dir string, save func(provider.Checkpoint) error) error {
	if g.engine.duringCheckpoint != nil {
		g.engine.duringCheckpoint()
	}
	check(errors.Join(os.WriteFile(dir+"/pages", bytes.Repeat([]byte("pages"), 10_000), 0o600),
		os.WriteFile(g.work+"/disk", []byte("disk"), 0o600)))
	return save(provider.Checkpoint{Needs: map[string]string{"need": "met"}, State: []byte("state"),
		Disk: g.work + "/disk"})
}

// These keys are all zeros.
var (
	dummyMasterKey = "AGE-SECRET-KEY-1QQQQQQQQQQQQQQQQQQQQQQQQQQQQQQQQQQQQQQQQQQQQQQQQQQQQ8H00W3"
	dummySigner    = ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize))
)

func openState(t *testing.T, dir string) (*sandbox.Manager, *remembering) {
	plain := wasm.New(wasm.Options{})
	engine := &remembering{Provider: plain, Salvager: plain.(provider.Salvager)}
	return open(t, sandbox.Config{
		Providers: []sandbox.Provider{engine}, StateDir: dir, CacheDir: testenv.TempDir(t), MemoryDir: testenv.MemoryDir(t),
		Snapshots: snapshot.Options{Key: dummyMasterKey}, Audit: audit.Options{Signer: dummySigner},
	}), engine
}

// The files in testdata/v1 must never be regenerated. They have a sandbox that was paused
// with its memory, and another whose owner died.
func TestAStateDirectoryOfVersion1Opens(t *testing.T) {
	ctx, dir := t.Context(), testenv.TempDir(t)
	require.NoError(t, os.CopyFS(dir, os.DirFS("testdata/v1/state")))
	journal := must(filepath.Glob(dir + "/sandboxes/*/journal.json"))[0]
	check(os.WriteFile(journal, bytes.Replace(must(os.ReadFile(journal)), []byte("THIS-BOOT"), []byte(hostfs.BootID()),
		1), 0o600))
	m, engine := openState(t, dir)
	here := sandbox.Spec{Image: "testdata/hello.wasm"}
	read := func(sb sandbox.Sandbox, path string) string { return string(must(sb.Files().ReadFile(ctx, path))) }

	require.Len(t, m.Recovered(), 1)
	require.NoError(t, m.Recovered()[0].Err)
	assert.Equal(t, "never saved", read(must(m.Resume(ctx, "crashed", here)), "/file"))

	tenant := must(m.In("tenant"))
	sb, err := tenant.Resume(ctx, "paused", here)
	require.NoError(t, err)
	assert.Equal(t, []string{"met", "state", "pages", "disk"}, engine.resumed)
	assert.Equal(t, "in the root, in a volume", read(sb, "/file")+", "+read(sb, "/data/file"))
	info := sb.Info()
	assert.Equal(t, []any{sandbox.Memory, "/data", map[string]string{"team": "a"}, int64(64 << 20)},
		[]any{info.Persistence, info.Dir, info.Labels, info.Limits.Memory})
	assert.WithinDuration(t, info.Created.Add(time.Hour), info.Deadline, time.Minute)
	assert.Equal(t, "data", must(tenant.Volumes(ctx))[0].Name)
	require.NoError(t, sb.Close())

	var bundle bytes.Buffer
	require.NoError(t, must(tenant.Audit()).Export(ctx, info.Log, &bundle))
	var starts []string
	_, err = audit.Read(&bundle, audit.Trust{Keys: []crypto.PublicKey{dummySigner.Public()}}, func(r audit.Record) error {
		if r.Kind == audit.Start {
			starts = append(append(starts, r.Op), r.Env...)
		}
		return nil
	})
	require.NoError(t, err)
	assert.Equal(t, []string{"create", "MODE", "resume", "MODE"}, starts, "its log goes on, and it has its variables")
}

// The files in testdata/v2 must never be regenerated. They have a sandbox whose memory is in chunks.
func TestMemoryOfVersion2Opens(t *testing.T) {
	dir := testenv.TempDir(t)
	require.NoError(t, os.CopyFS(dir, os.DirFS("testdata/v2/state")))
	m, engine := openState(t, dir)
	sb, err := m.Resume(t.Context(), "paused", sandbox.Spec{Image: "testdata/hello.wasm"})
	require.NoError(t, err)
	assert.Equal(t, []string{"met", "state", strings.Repeat("pages", 10_000), "disk"}, engine.resumed)
	assert.Equal(t, "in the root", string(must(sb.Files().ReadFile(t.Context(), "/file"))))
}
