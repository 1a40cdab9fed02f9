package mcp_test

import (
	"os"
	"path/filepath"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/testutil/exampletest"
	"github.com/sandbox/sandbox/server/mcp"
	"github.com/sandbox/sandbox/workspace"
)

func TestRollbackAndPatchOnTheTaggedEngine(t *testing.T) {
	t.Parallel()
	checkout := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(checkout, "notes"), []byte("first\n"), 0o644))
	sb := create(t, exampletest.Config(t), sandbox.Spec{Dir: sandbox.WorkspaceDir})
	_, err := sb.MountWorkspace(t.Context(), checkout, workspace.Options{})
	require.NoError(t, err)
	foreign, err := sb.Snapshot(t.Context(), sandbox.SnapshotOptions{})
	require.NoError(t, err)
	server := mcp.New(sb, mcp.Options{MaxOutput: maxOutput})
	m := connect(t.Context(), t, server)
	assert.Equal(t, "There are no changes in /workspace.", m.ok(t, "show_patch", nil))

	const look = "kept, open('notes').read()"
	cell := func(code string) args { return args{"code": code, "timeout_seconds": 600} }
	m.ok(t, "run_code", cell("kept = 1; open('notes', 'w').write('second\\n')"))
	assert.Contains(t, m.ok(t, "snapshot", nil), "variables as snapshot-1")
	assert.Contains(t, m.ok(t, "snapshot", args{"files_only": true}), "files as snapshot-2")
	m.ok(t, "run_code", cell("kept = 2; open('notes', 'w').write('third\\n')"))
	assert.Len(t, server.Snapshots(), 2)
	assert.Contains(t, m.fails(t, "rollback", args{"snapshot": foreign}), "the latest snapshot-2")

	var calls sync.WaitGroup
	for i := range 8 {
		calls.Go(func() {
			if i%4 == 1 {
				m.ok(t, "rollback", args{"snapshot": "snapshot-1"})
			}
			assert.Regexp(t, `\(1, 'second|\(2, 'third`, m.ok(t, "run_code", cell(look)),
				"each call sees one sandbox or the other")
		})
	}
	calls.Wait()
	assert.Contains(t, m.ok(t, "run_code", cell(look)), "(1, 'second")
	require.ErrorIs(t, sb.Err(), sandbox.ErrClosed)
	require.NoError(t, server.Sandbox().Err())

	m.ok(t, "rollback", args{"snapshot": "snapshot-2"})
	assert.Contains(t, m.fails(t, "run_code", cell(look)), "NameError")

	m.shell(t, "mkdir -p .github/workflows; echo hidden >.github/workflows/ci.yml; ln -s /etc/passwd out; seq 5000 >zeros")
	patch := m.ok(t, "show_patch", nil)
	assert.Regexp(t,
		`added .github/workflows/ci.yml: .*must approve it\nmodified notes\nadded out: not shown.*\nadded zeros\n`, patch)
	assert.Regexp(t, `(?s)-first\n\+second\n.*\[\d+ more bytes of the patch are left out`, patch)
	assert.NotContains(t, patch, "hidden")
	assert.NotContains(t, patch, checkout)
	assert.Less(t, len(patch), maxOutput+200)
	assert.Regexp(t, `(?s)^\[files\]\nmodified notes\n\[patch\]\n.*\+second\n$`,
		m.ok(t, "show_patch", args{"path": "/workspace/notes"}))

	m.shell(t, "rm notes; mkdir notes; echo inside >notes/file")
	assert.Contains(t, m.ok(t, "show_patch", args{"path": "notes/file"}), "+inside")

	entries, err := os.ReadDir(checkout)
	require.NoError(t, err)
	assert.Len(t, entries, 1, "the checkout is untouched")
}
