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
		pinned, err := Pin(path, cache)
		require.NoError(t, err)
		copied, err := os.ReadFile(pinned)
		require.NoError(t, err)
		assert.Equal(t, build, string(copied))
	}
}
