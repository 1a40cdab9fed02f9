//go:build linux

package supervisor

import (
	"bufio"
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/engine/agent"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
)

// Firecracker deadlocks on SIGPIPE from its console, with the guest's disk not yet written out.
func TestARuntimeCanPrintAfterItsOwnerHasGone(t *testing.T) {
	testenv.NeedRoot(t)
	program, err := agent.Locate(t.Context(), "", testenv.CacheDir(t))
	require.NoError(t, err)
	work := testenv.TempDir(t)
	disk, mark := filepath.Join(work, "disk"), filepath.Join(work, "mark")
	require.NoError(t, errors.Join(os.WriteFile(disk, nil, 0o600), os.WriteFile(mark, nil, 0o600)))
	p, err := Launch(Plan{
		Agent: program, Work: work, FirstID: RandomID(), ExitSave: ExitSave{Mark: mark, Time: MaxExitSaveTime},
		Jail: &Jail{Dir: filepath.Join(Stage, "jail"), Writable: map[string]string{"disk": disk}},
		Command: []string{testenv.Tool(t, "busybox"), "sh", "-c", `
			[ -e /proc/self/fd/4 ] && echo "it has the host's end" || echo ready
			until [ -s disk ]; do usleep 1000; done
			echo last words && echo written out >>disk`},
	})
	require.NoError(t, err)
	line, _ := bufio.NewReader(p.Stream).ReadString('\n')
	assert.Equal(t, "ready\n", line)

	assert.NoError(t, errors.Join(p.Stream.Close(), p.control.Close()))
	assert.NoError(t, os.WriteFile(disk, []byte("orphaned\n"), 0o600))
	assert.Empty(t, p.Stop())
	kept, err := os.ReadFile(disk)
	require.NoError(t, err)
	assert.Equal(t, "orphaned\nwritten out\n", string(kept))
}
