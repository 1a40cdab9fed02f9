package tree

import (
	"bytes"
	"errors"
	"io"
	"io/fs"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/provider"
)

// A transcript holds entries, data as strings, and the sizes of holes.
type transcript []any

func (t *transcript) Entry(e provider.Entry) error { *t = append(*t, e); return nil }
func (t *transcript) Data(p []byte) error          { *t = append(*t, string(p)); return nil }
func (t *transcript) Hole(size int64) error        { *t = append(*t, size); return nil }

func (t *transcript) writeTo(w provider.TreeWriter) (err error) {
	for _, item := range *t {
		switch item := item.(type) {
		case provider.Entry:
			err = errors.Join(err, w.Entry(item))
		case string:
			err = errors.Join(err, w.Data([]byte(item)))
		case int64:
			err = errors.Join(err, w.Hole(item))
		}
	}
	return err
}

// The stream in testdata/v1 must never be regenerated.
func TestTheStreamOfVersion1(t *testing.T) {
	when := time.Unix(1_700_000_000, 5)
	want := transcript{
		provider.Entry{Path: ".", Mode: fs.ModeDir | fs.ModeSticky | 0o755, ModTime: when, Opaque: true},
		provider.Entry{
			Path: "file\xff", Mode: fs.ModeSetuid | 0o640, UID: 1, GID: 2, ModTime: when,
			Xattrs: map[string][]byte{"user.a": {0}, "user.b": {1}},
		},
		"start", int64(1 << 33), "end",
		provider.Entry{Path: "twin", SameAs: "file\xff", ModTime: when},
		provider.Entry{Path: "link", Mode: fs.ModeSymlink | 0o777, Target: "../away", ModTime: when},
		provider.Entry{Path: "device", Mode: fs.ModeDevice | fs.ModeCharDevice | 0o600, Major: 3, Minor: 4, ModTime: when},
		provider.Entry{Path: "gone", Removed: true, ModTime: when},
	}
	var written bytes.Buffer
	require.NoError(t, Encode(&written, want.writeTo))
	fixed, err := os.ReadFile("testdata/v1/stream")
	require.NoError(t, err)
	assert.Equal(t, fixed, written.Bytes(), "an agent in a memory snapshot reads only this")
	var got transcript
	require.NoError(t, Decode(bytes.NewReader(fixed), &got))
	assert.Equal(t, want, got)
}

func TestAStreamNamesItsLimits(t *testing.T) {
	for _, e := range []provider.Entry{
		{Xattrs: map[string][]byte{"user.a": make([]byte, maxXattrBytes)}},
		{Target: string(make([]byte, maxRecord))},
	} {
		assert.ErrorIs(t, Encode(io.Discard, (&transcript{e}).writeTo), provider.ErrLimit)
	}
}

type endlessDir struct{}

func (endlessDir) Readdirnames(n int) ([]string, error) { return make([]string, n), nil }

func TestADirectoryIsNotReadPastItsLimit(t *testing.T) {
	_, err := readNames(endlessDir{})
	assert.ErrorIs(t, err, provider.ErrLimit)
}
