//go:build linux

package guest

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestOnlyTheWorkloadsProcessesAreLiving(t *testing.T) {
	const ordinary, kthreadd = 4194304, 2129984
	stat := func(state string, flags int) *fstest.MapFile {
		return &fstest.MapFile{Data: fmt.Appendf(nil, "0 (sh) %s 0 0 0 0 -1 %d%s\n", state, flags, strings.Repeat(" 0", 43))}
	}
	agent := os.Getpid()
	dir := func(offset int) string { return strconv.Itoa(agent + offset) }
	proc := t.TempDir()
	require.NoError(t, os.CopyFS(proc, fstest.MapFS{
		"self/stat":      stat("R", ordinary),
		dir(0) + "/stat": stat("R", ordinary),
		dir(1) + "/stat": stat("S", ordinary),
		dir(2) + "/stat": stat("S", kthreadd),
		dir(3) + "/stat": stat("Z", ordinary),
		dir(4) + "/gone": {},
	}))

	living := livingIn(proc)
	require.Len(t, living, 1)
	assert.Equal(t, agent+1, living[0].pid)
}
