package audit

import (
	"bytes"
	"encoding/json"
	"flag"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var writeVectors = flag.Bool("write-vectors", false, "write testdata anew, for a new version of the format")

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
	f.append(l, Record{Action: Action{Kind: Start, Op: "create"}, Run: Run{Sandbox: "example", Provider: "gvisor"}}, command("cat", "caf\xe9"))
	vectors["valid-running.jsonl"] = f.export("example")
	f.append(l, Record{Action: Action{Kind: Done}, Of: 2, Outcome: Outcome{ExitCode: new(0)}}, connection("a.test", Denied), connection("a.test", Denied))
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
	vectors["valid-crash-and-new-key.jsonl"], vectors["keys.pem"] = next.export("example"), append(f.PublicKey(), next.PublicKey()...)

	stranger := under(3)
	stranger.commands(stranger.create("other"), 1)
	lines := linesOf(ended)
	vectors["valid-ended.jsonl"], vectors["untrusted-key.jsonl"] = ended, stranger.export("other")
	vectors["tampered-byte.jsonl"] = bytes.Replace(ended, []byte("a.test"), []byte("b.test"), 1)
	vectors["tampered-dropped.jsonl"] = bytes.Join(slices.Concat(lines[:5], lines[8:]), nil)
	at := position{log: "example", records: 2}
	for _, line := range lines[:5] {
		at.advance(line)
	}
	seal, err := at.sign(sealTag, f.signer)
	require.NoError(t, err)
	vectors["tampered-seal-as-last.jsonl"] = append(bytes.Join(lines[:5], nil), seal.line(lastTag)...)
	vectors["truncated-at-a-seal.jsonl"] = bytes.Join(lines[:5], nil)
	return vectors
}

func TestVectors(t *testing.T) {
	stored := map[string][]byte{}
	for name, made := range makeVectors(t) {
		path := filepath.Join("testdata", name)
		if *writeVectors {
			require.NoError(t, os.WriteFile(path, made, 0o644))
		}
		var err error
		stored[name], err = os.ReadFile(path)
		require.NoError(t, err)
		assert.Equal(t, string(stored[name]), string(made), "the format has changed")
	}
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
