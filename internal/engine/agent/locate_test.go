package agent

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestPinTellsBuildsOfOneSizeAndTimeApart(t *testing.T) {
	path, cache := filepath.Join(t.TempDir(), program), t.TempDir()
	for _, build := range []string{"old", "new"} {
		require.NoError(t, os.WriteFile(path, []byte(build), 0o755))
		require.NoError(t, os.Chtimes(path, time.Unix(0, 0), time.Unix(0, 0)))
		// The second time the file's stamp can be trusted, so its digest is remembered. The third time uses that.
		for _, wait := range []time.Duration{0, 50 * time.Millisecond, 0} {
			time.Sleep(wait)
			pinned, err := Pin(path, cache)
			require.NoError(t, err)
			copied, err := os.ReadFile(pinned)
			require.NoError(t, err)
			assert.Equal(t, build, string(copied))
		}
	}
}
