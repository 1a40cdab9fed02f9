package audit

import (
	"bytes"
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// everyMember makes no sense as a record, but has each name of version 1.
var everyMember = Record{
	Action: Action{
		Kind: Command, Op: "op", Args: []string{"arg"}, Env: []string{"ENV"}, Dir: "/dir", User: "user", Process: 1,
		Path: "/path", Source: "/source",
		Target: "/target", Change: "change", SHA256: "sha256", Mode: "mode", Host: "a.test", Port: 2,
		Secrets: []string{"KEY"}, Model: "model",
		Snapshot: "snapshot", Volume: "volume",
	},
	Verdict: Allowed, Reason: "reason", Of: 3, Count: 4, PID: 5, ParentPID: 6,
	Outcome: Outcome{
		Error: "error", ExitCode: new(7), Killed: "timeout", Process: 8, Status: 200, Sent: 9, Received: 10, Model: "model",
		Tokens: Tokens{Input: 11, Cached: 12, Output: 13, Estimated: true}, Snapshot: "snapshot",
	},
	Run: Run{
		Sandbox: "sandbox", Name: "name", Namespace: "namespace", Provider: "provider", Isolation: "isolation",
		Image: "image", ImageID: "id",
		Labels: []string{"a=b"}, Limits: []string{"cpus=1"},
		Parent:  Head{Log: "parent", Records: 14, Hash: "hash", Signature: "signature"},
		Tracing: Tracing{Observer: "host", Coverage: "sampled", Detail: "detail"},
	},
	Rules: Rules{
		AllowAll: true, Allow: []string{"a.test"}, Deny: []string{"b.test"}, Routes: []string{"c.test=192.0.2.1:443"},
		Secrets: []string{"KEY@a.test"}, Options: []string{"strict=true"},
	},
}

func makeVectors(t *testing.T) map[string][]byte {
	dir, clock := t.TempDir(), time.Date(2026, 1, 2, 3, 4, 5, 0, time.UTC)
	under := func(seed byte) fixture {
		f := openFixture(t, dir, Options{Signer: testKey(seed)})
		f.now = func() time.Time {
			clock = clock.Add(250 * time.Millisecond)
			return clock
		}
		return f
	}
	f, vectors := under(1), map[string][]byte{}
	l := f.create("example")
	f.append(l, Record{Action: Action{Kind: Start, Op: "create"}, Run: Run{Sandbox: "example", Provider: "gvisor"}},
		command("cat", "caf\xe9"))
	vectors["valid-running.jsonl"] = f.export("example")
	f.append(l, Record{Action: Action{Kind: Done}, Of: 2, Outcome: Outcome{ExitCode: new(0)}},
		connection("a.test", Denied), connection("a.test", Denied))
	require.NoError(t, l.Close("paused"))
	ended := f.export("example")
	head, err := f.Head(t.Context(), "example")
	require.NoError(t, err)
	vectors["head.json"], err = json.Marshal(head)
	require.NoError(t, err)

	l = f.resumed("example")
	f.append(l, Record{Action: Action{Kind: Start, Op: "resume"}})
	f.crash(l)
	next := under(2)
	vectors["valid-crash-and-new-key.jsonl"] = next.export("example")
	vectors["keys.pem"] = append(f.PublicKey(), next.PublicKey()...)

	stranger := under(3)
	stranger.commands(stranger.create("other"), 1)
	lines := linesOf(ended)
	vectors["valid-ended.jsonl"], vectors["untrusted-key.jsonl"] = ended, stranger.export("other")
	vectors["tampered-byte.jsonl"] = bytes.Replace(ended, []byte("a.test"), []byte("b.test"), 1)
	vectors["tampered-dropped.jsonl"] = bytes.Join(slices.Concat(lines[:5], lines[8:]), nil)
	at := position{version: 1, log: "example", records: 2}
	for _, line := range lines[:5] {
		at.advance(line)
	}
	seal, err := at.sign(sealTag, f.signer)
	require.NoError(t, err)
	vectors["tampered-seal-as-last.jsonl"] = append(bytes.Join(lines[:5], nil), seal.line(lastTag)...)
	vectors["truncated-at-a-seal.jsonl"] = bytes.Join(lines[:5], nil)

	full := f.create("full")
	f.append(full, everyMember)
	require.NoError(t, full.Close("closed"))
	vectors["valid-every-member.jsonl"] = f.export("full")
	return vectors
}

// The vectors in testdata/v1 must never be regenerated.
func storedVectors(t *testing.T) map[string][]byte {
	entries, err := os.ReadDir("testdata/v1")
	require.NoError(t, err)
	stored := map[string][]byte{}
	for _, entry := range entries {
		stored[entry.Name()], err = os.ReadFile(filepath.Join("testdata/v1", entry.Name()))
		require.NoError(t, err)
	}
	return stored
}

func TestNewLogsAreWrittenAsTheVectors(t *testing.T) {
	stored := storedVectors(t)
	for name, made := range makeVectors(t) {
		assert.Equal(t, string(stored[name]), string(made), "the format has changed, which takes a new version")
	}
}

func TestAVersion1LogIsReadAndGoesOn(t *testing.T) {
	f := newFixture(t, Options{})
	f.overwrite("full", storedVectors(t)["valid-every-member.jsonl"])
	f.commands(f.resumed("full"), 1)
	_, records := f.read("full")
	require.Equal(t, []Kind{Command, End, Command}, kinds(records))
	records[0].Seq, records[0].Time = 0, time.Time{}
	assert.Equal(t, everyMember, records[0])
}

func TestVectors(t *testing.T) {
	stored := storedVectors(t)
	keys, err := ParseKeys(stored["keys.pem"])
	require.NoError(t, err)
	for name, bundle := range stored {
		if verdict, _, isBundle := strings.Cut(name, "-"); isBundle {
			wanted := map[string]error{"tampered": ErrTampered, "truncated": ErrTruncated, "untrusted": ErrUntrusted}[verdict]
			assert.ErrorIs(t, verify(bundle, Trust{Keys: keys}), wanted, name)
		}
	}
	head, err := ParseHead(stored["head.json"])
	require.NoError(t, err)
	require.NoError(t, verify(stored["valid-crash-and-new-key.jsonl"], Trust{keys, head}))
	assert.ErrorIs(t, verify(stored["valid-running.jsonl"], Trust{keys, head}), ErrTruncated)
}
