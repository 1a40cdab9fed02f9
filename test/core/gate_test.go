package core_test

import (
	"bytes"
	"context"
	"crypto"
	"crypto/ed25519"
	"errors"
	"io"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/audit"
	"github.com/sandbox/sandbox/provider"
)

type flakySigner struct {
	ed25519.PrivateKey
	isDown atomic.Bool
}

func newFlakySigner() *flakySigner {
	return &flakySigner{PrivateKey: ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize))}
}

func (s *flakySigner) Sign(random io.Reader, message []byte, opts crypto.SignerOpts) ([]byte, error) {
	if s.isDown.Load() {
		return nil, errors.New("the KMS is down")
	}
	return s.PrivateKey.Sign(random, message, opts)
}

// countedStarts is a guest in which no command is found.
type countedStarts struct {
	noProcesses
	count atomic.Int32
}

func (c *countedStarts) Start(context.Context, provider.Command) (provider.ProcessID, provider.Output, error) {
	c.count.Add(1)
	return 0, nil, provider.ErrCommandNotFound
}

func countingFake() (*fakeEngine, *atomic.Int32) {
	engine, guest := limitedFake(), new(countedStarts)
	engine.processes = guest
	return engine, &guest.count
}

func recordsOf(t *testing.T, m *sandbox.Manager, id string) (all []audit.Record) {
	logs, err := m.Audit()
	require.NoError(t, err)
	var bundle bytes.Buffer
	require.NoError(t, logs.Export(t.Context(), id, &bundle))
	_, err = audit.Read(&bundle, audit.Trust{}, func(r audit.Record) error {
		all = append(all, r)
		return nil
	})
	require.NoError(t, err)
	return all
}

var anyCommand = sandbox.Cmd{Args: []string{"program"}}

func TestOpenNeedsASignerThatWorks(t *testing.T) {
	signer, providers := newFlakySigner(), []provider.Provider{limitedFake()}
	signer.isDown.Store(true)
	_, err := sandbox.Open(t.Context(), sandbox.Config{Providers: providers, StateDir: t.TempDir(),
		Audit: audit.Options{Signer: signer}})
	require.ErrorContains(t, err, "the KMS is down")

	dir := t.TempDir()
	require.NoError(t, open(t, sandbox.Config{StateDir: dir}, limitedFake()).Close())
	require.NoError(t, os.WriteFile(filepath.Join(dir, "audit", "key.pem"), []byte("damaged"), 0o600))
	_, err = sandbox.Open(t.Context(), sandbox.Config{Providers: providers, StateDir: dir})
	assert.ErrorContains(t, err, "key.pem")
}

func TestWhatCannotBeRecordedDoesNotHappen(t *testing.T) {
	signer := newFlakySigner()
	engine, starts := countingFake()
	m := open(t, sandbox.Config{Audit: audit.Options{Signer: signer}}, engine)
	sb := create(t, m, sized(1, 1))
	signer.isDown.Store(true)
	_, err := sb.Exec(t.Context(), anyCommand)
	require.ErrorIs(t, err, sandbox.ErrNotRecorded)
	<-sb.Done()
	assert.Zero(t, starts.Load())
	require.ErrorIs(t, sb.Err(), sandbox.ErrNotRecorded)
	require.ErrorIs(t, sb.Close(), sandbox.ErrNotRecorded)

	signer.isDown.Store(false)
	records := recordsOf(t, m, sb.Info().Log)
	assert.Equal(t, audit.Gap, records[len(records)-2].Kind)
}

func TestDecideMayWaitForAPerson(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		engine, starts := countingFake()
		m := open(t, sandbox.Config{Decide: func(ctx context.Context, sb sandbox.Listing, action audit.Action) error {
			assert.Equal(t, map[string]string{"user": "u"}, sb.Labels)
			action.Args[0] = "another"
			select {
			case <-time.After(time.Hour):
			case <-ctx.Done():
			}
			return nil
		}}, engine)
		spec := sized(1, 1)
		spec.Labels, spec.IdleTimeout = map[string]string{"user": "u"}, time.Minute
		sb := create(t, m, spec)
		_, err := sb.Exec(t.Context(), anyCommand)
		require.ErrorIs(t, err, sandbox.ErrCommandNotFound)

		impatient, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		_, err = sb.Exec(impatient, anyCommand)
		require.ErrorIs(t, err, context.DeadlineExceeded)

		time.AfterFunc(time.Second, func() { sb.Close() })
		_, err = sb.Exec(t.Context(), anyCommand)
		require.ErrorIs(t, err, sandbox.ErrClosed)
		assert.EqualValues(t, 1, starts.Load(), "an answer that comes too late allows nothing")

		<-sb.Done()
		records := recordsOf(t, m, sb.Info().Log)
		assert.Equal(t, []any{audit.Allowed, []string{"program"}, audit.Denied},
			[]any{records[2].Verdict, records[2].Args, records[4].Verdict})
	})
}

func TestWithoutAuditTheGateStillDecides(t *testing.T) {
	engine, starts := countingFake()
	dir := t.TempDir()
	m := open(t, sandbox.Config{StateDir: dir, NoAudit: true,
		Decide: func(context.Context, sandbox.Listing, audit.Action) error { return os.ErrPermission }}, engine)
	_, err := create(t, m, sized(1, 1)).Exec(t.Context(), anyCommand)
	require.ErrorIs(t, err, sandbox.ErrRefused)
	require.ErrorIs(t, err, os.ErrPermission)
	assert.Zero(t, starts.Load())
	_, err = m.Audit()
	require.ErrorIs(t, err, errors.ErrUnsupported)
	assert.NoDirExists(t, filepath.Join(dir, "audit"))
}

func TestAClaimTakesItsLogToItsNamespace(t *testing.T) {
	m := open(t, sandbox.Config{}, limitedFake())
	pool := newPool(t, m, sandbox.PoolConfig{Min: 3})
	sb, err := pool.Claim(t.Context(), sandbox.Claim{Namespace: "tenant", Labels: map[string]string{"job": "7"}})
	require.NoError(t, err)
	require.NoError(t, pool.Close())
	tenant, err := m.In("tenant")
	require.NoError(t, err)
	claimed := recordsOf(t, tenant, sb.Info().Log)[2]
	assert.Equal(t, audit.Run{Namespace: "tenant", Labels: []string{"job=7"}}, claimed.Run)

	logs, err := m.Audit()
	require.NoError(t, err)
	left, err := logs.List(t.Context())
	require.NoError(t, err)
	assert.Empty(t, left, "members that nobody had leave no log")
}
