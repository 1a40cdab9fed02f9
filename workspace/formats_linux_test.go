package workspace

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/snapshot"
)

// The files in testdata/v1 must never be regenerated.
const capturedInV1 snapshot.ID = "004f0f0199b7bdcc4bf2411a0e84732f4055239b"

func storeOfV1(t *testing.T) (_ *snapshot.Store, dir string) {
	dir = t.TempDir()
	require.NoError(t, os.CopyFS(dir, os.DirFS("testdata/v1/store")))
	store, err := snapshot.Open(dir, snapshot.Options{})
	require.NoError(t, err)
	return store, dir
}

func TestANoteOfVersion1(t *testing.T) {
	store, dir := storeOfV1(t)
	w, err := Open(t.Context(), store, capturedInV1)
	require.NoError(t, err)
	assert.Equal(t, record{
		Version: 1, Dir: "/srv/repo/app", Prefix: "app/", Format: "sha1", LeaveOut: []string{"private"},
		Keep: []string{".env.example"},
		LeftOut: []LeftOut{
			{".env", Credential}, {".hg", Reserved}, {"build", Ignored}, {"fifo", Special}, {"pem", PrivateKey},
			{"private", Requested},
		},
		IgnoredDirs: map[string]bool{"build": true},
		Ignores: map[string][]ignoreSource{".": {
			{Text: "\n*.tmp\n", Lead: "app/", AnyCase: true, StartsRepository: true},
			{Text: "*.o\n", Lead: "app/", AnyCase: true}, {Text: "build/\n", AnyCase: true},
		}},
		AutorunPaths: []string{"myhooks", "myhooks/pre-commit"},
	}, w.record)

	text, err := json.Marshal(w.LeftOut()[4])
	require.NoError(t, err)
	assert.Equal(t, `{"path":"pem","reason":"private-key"} holds a private key`, fmt.Sprintf("%s %s", text, PrivateKey))

	newer, err := encoding.Marshal(map[string]any{"version": 2, "dir": 0})
	require.NoError(t,
		errors.Join(err, os.WriteFile(filepath.Join(dir, "notes", string(capturedInV1)+".workspace"), newer, 0o600)))
	_, err = Open(t.Context(), store, capturedInV1)
	assert.ErrorIs(t, err, errors.ErrUnsupported)
}

// halfApplied has taken a step of each kind, as testdata/v1/journal lists them.
func halfApplied(t *testing.T, edit func(journal []byte) []byte) (_ *Workspace, oldFile string) {
	store, _ := storeOfV1(t)
	w, err := newWorkspace(store, t.TempDir(), Options{})
	require.NoError(t, err)
	data, err := os.ReadFile("testdata/v1/journal")
	oldFile = filepath.Join(w.Dir(), stagePrefix+"v1", "old-0")
	require.NoError(t, errors.Join(err,
		os.MkdirAll(filepath.Dir(w.journalFile()), 0o700), os.WriteFile(w.journalFile(), edit(data), 0o600),
		os.Mkdir(filepath.Dir(oldFile), 0o700), os.WriteFile(oldFile, []byte("old"), 0o644),
		os.Mkdir(filepath.Join(w.Dir(), "made"), 0o755),
		os.WriteFile(filepath.Join(w.Dir(), "made", "file"), []byte("new"), 0o644),
	))
	return w, oldFile
}

func TestAJournalOfVersion1(t *testing.T) {
	w, _ := halfApplied(t, bytes.Clone)
	require.NoError(t, w.recoverJournal())
	left, err := fs.Glob(os.DirFS(w.Dir()), "*")
	require.NoError(t, err)
	assert.Equal(t, []string{"removed"}, left)
	text, err := os.ReadFile(filepath.Join(w.Dir(), "removed", "file"))
	require.NoError(t, err)
	assert.Equal(t, "old", string(text))
}

func TestAJournalThatIsNotUnderstoodKeepsTheOldFiles(t *testing.T) {
	for want, change := range map[error][2]string{
		errors.ErrUnsupported: {"version\x01", "version\x02"}, snapshot.ErrCorrupt: {"do\x01", "do\x05"},
	} {
		w, oldFile := halfApplied(t, func(data []byte) []byte {
			return []byte(strings.Replace(string(data), change[0], change[1], 1))
		})
		assert.ErrorIs(t, w.recoverJournal(), want)
		assert.FileExists(t, oldFile)
		assert.FileExists(t, w.journalFile())
	}
}
