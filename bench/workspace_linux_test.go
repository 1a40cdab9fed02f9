package bench

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/snapshot"
	"github.com/sandbox/sandbox/workspace"
)

// BenchmarkSecondCapture has one changed file on our side, and an empty store on the other.
func BenchmarkSecondCapture(b *testing.B) {
	dir := goTree(b)
	newCapture := func() func() {
		store, err := snapshot.Open(b.TempDir(), snapshot.Options{})
		require.NoError(b, err)
		return func() {
			_, err := workspace.Capture(b.Context(), store, dir, workspace.Options{})
			require.NoError(b, err)
		}
	}
	again := newCapture()
	compareFresh(b, func() func() {
		require.NoError(b, os.WriteFile(filepath.Join(dir, "src/net/http/server.go"), fmt.Append(nil, time.Now()), 0o644))
		return again
	}, newCapture)
}
