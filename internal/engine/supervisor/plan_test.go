//go:build linux

package supervisor

import (
	"fmt"
	"io"
	"math"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/provider"
)

func TestAnotherReleasesPlanIsRefused(t *testing.T) {
	for _, text := range []string{
		fmt.Sprintf(`{"Version": %d}`, version-1),
		fmt.Sprintf(`{"Version": %d}`, version+1),
		`{"FirstID": 1}`,
		`[]`,
		fmt.Sprintf(`{"Version": %d, "Later": true}`, version),
		fmt.Sprintf(`{"Version": %d, "Jail": {"Later": true}}`, version),
	} {
		_, err := readPlan(strings.NewReader(text))
		assert.ErrorContains(t, err, "another release", text)
	}
	plan, err := readPlan(strings.NewReader(fmt.Sprintf(`{"Version": %d, "FirstID": 7}`, version)))
	assert.NoError(t, err)
	assert.Equal(t, 7, plan.FirstID)
}

func TestAPlanThatIsCutShortIsRefused(t *testing.T) {
	_, err := readPlan(strings.NewReader(fmt.Sprintf(`{"Version": %d, "FirstID"`, version)))
	assert.ErrorIs(t, err, io.ErrUnexpectedEOF)
}

func TestPathsThatTheSupervisorCoversAreRefused(t *testing.T) {
	assert.NoError(t, CheckVisible("/var/lib/state", "/devices", "/system", "/home/proc"))
	for _, path := range []string{"/dev", "/dev/shm/state", "/proc/1/root", "/sys/fs"} {
		var obstacle *provider.Obstacle
		require.ErrorAs(t, CheckVisible("/var", path), &obstacle)
		assert.Contains(t, obstacle.Reason, path)
	}
}

func TestARandomIDBeginsAWholeRangeOfUnprivilegedIDs(t *testing.T) {
	for range 1000 {
		id := RandomID()
		require.Zero(t, id%IDs)
		require.Greater(t, id, 600_100_000, "useradd hands out subordinate ids up to here")
		require.LessOrEqual(t, id+IDs, math.MaxInt32)
	}
}
