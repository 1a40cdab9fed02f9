package audit

import (
	"bytes"
	"crypto"
	"crypto/ed25519"
	"fmt"
	"os"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
)

func TestMain(m *testing.M) {
	if dir := os.Getenv(writerVariable); dir != "" {
		appendUntilKilled(dir)
	}
	goleak.VerifyTestMain(m)
}

func testKey(seed byte) ed25519.PrivateKey {
	return ed25519.NewKeyFromSeed(bytes.Repeat([]byte{seed}, ed25519.SeedSize))
}

func trusting(signers ...crypto.Signer) (trust Trust) {
	for _, s := range signers {
		trust.Keys = append(trust.Keys, s.Public())
	}
	return trust
}

type fixture struct {
	*testing.T
	keeper
}

func newFixture(t *testing.T, opts Options) fixture { return openFixture(t, t.TempDir(), opts) }

func openFixture(t *testing.T, dir string, opts Options) fixture {
	if opts.Signer == nil {
		opts.Signer = testKey(1)
	}
	store, err := Open(dir, opts)
	require.NoError(t, err)
	return fixture{t, keeper{store}}
}

func (f fixture) create(id string) *openLog {
	l, err := f.Create(id)
	require.NoError(f, err)
	f.Cleanup(func() { _ = l.Close("the test is over") })
	return l
}

func (f fixture) resumed(id string) *openLog {
	l, err := f.Resume(f.Context(), id)
	require.NoError(f, err)
	f.Cleanup(func() { _ = l.Close("the test is over") })
	return l
}

func command(args ...string) Record {
	return Record{Action: Action{Kind: Command, Args: args}, Verdict: Allowed}
}

func connection(host string, verdict Verdict) Record {
	return Record{Action: Action{Kind: Connection, Host: host, Port: 443}, Verdict: verdict}
}

func (f fixture) append(l *openLog, records ...Record) {
	f.Helper()
	_, err := l.Append(records...)
	require.NoError(f, err)
}

func (f fixture) commands(l *openLog, n int) {
	for i := range n {
		f.append(l, command("step", fmt.Sprint(i)))
	}
}

// crash leaves a log as the death of its process would.
func (f fixture) crash(l *openLog) {
	l.mu.Lock()
	defer l.mu.Unlock()
	stopTimer(&l.noteTimer)
	stopTimer(&l.repeatTimer)
	require.NoError(f, l.writer.file.Close())
	require.NoError(f, l.lock.Close())
	l.lock = nil
	f.open.Delete(l.id)
}

func (f fixture) export(id string) []byte {
	f.Helper()
	var bundle bytes.Buffer
	require.NoError(f, f.Export(f.Context(), id, &bundle))
	return bundle.Bytes()
}

func (f fixture) read(id string) (report Report, records []Record) {
	f.Helper()
	report, err := Read(bytes.NewReader(f.export(id)), trusting(f.signer.private), func(r Record) error {
		records = append(records, r)
		return nil
	})
	require.NoError(f, err)
	return report, records
}

func (f fixture) raw(id string) []byte {
	data, err := os.ReadFile(f.path(id))
	require.NoError(f, err)
	return data
}

func (f fixture) overwrite(id string, data []byte) {
	require.NoError(f, os.WriteFile(f.path(id), data, 0o600))
}

func kinds(records []Record) (all []Kind) {
	for _, r := range records {
		all = append(all, r.Kind)
	}
	return all
}

func verify(bundle []byte, trust Trust) error {
	_, err := Verify(bytes.NewReader(bundle), trust)
	return err
}

func linesOf(bundle []byte) [][]byte {
	lines := bytes.SplitAfter(bundle, []byte("\n"))
	return lines[: len(lines)-1 : len(lines)-1]
}
