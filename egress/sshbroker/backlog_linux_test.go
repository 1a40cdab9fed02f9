package sshbroker

import (
	"io"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/testutil/brokertest"
)

func TestOnlyWhatIsNotPassedOnIsBounded(t *testing.T) {
	f := fixture{t, brokertest.SSHD(t)}
	client, err := f.connect("git", "shell", egress.File(f.Dir+"/user"))
	require.NoError(t, err)

	bulk, err := client.NewSession()
	require.NoError(t, err)
	bulk.Stdin = strings.NewReader(strings.Repeat("x", 2*maxBacklog))
	output, err := bulk.Output("cat")
	require.NoError(t, err)
	assert.Len(t, output, 2*maxBacklog)

	// Nothing reads a session that has not started, and its window has room for 2 MiB of payload.
	unstarted, _, err := client.OpenChannel("session", nil)
	require.NoError(t, err)
	sent := 0
	for ; err == nil && sent < 1<<20; sent++ {
		_, err = io.WriteString(unstarted, "x")
	}
	assert.Error(t, err, "after %d packets", sent)
}
