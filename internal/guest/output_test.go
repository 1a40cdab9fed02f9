//go:build linux

package guest

import (
	"bytes"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestOutputEndsAtTheExitAndLaterWritersLiveOn(t *testing.T) {
	from, background, err := os.Pipe()
	require.NoError(t, err)
	defer background.Close()
	_, err = background.WriteString("before the exit")
	require.NoError(t, err)
	require.NoError(t, from.SetReadDeadline(longAgo)) // the command has exited

	var output bytes.Buffer
	delivered := make(chan struct{})
	go relayOutput(from, &output, func() { close(delivered) })
	<-delivered
	_, err = background.Write(make([]byte, 2*maxPipeSize))
	assert.NoError(t, err)
	assert.Equal(t, "before the exit", output.String())
}
