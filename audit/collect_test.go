package audit

import (
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// closedLog leaves a log that has the size and the age given.
func (f fixture) closedLog(id string, size int64, age time.Duration) {
	l := f.create(id)
	f.commands(l, 1)
	require.NoError(f, l.Close("closed"))
	require.NoError(f, os.Truncate(f.path(id), size))
	require.NoError(f, os.Chtimes(f.path(id), time.Time{}, time.Now().Add(-age)))
}

func (f fixture) tenant(name string) fixture { return fixture{f.T, keeper{f.Sub(name)}} }

func (f fixture) collect(keep map[string]bool) []string {
	deleted, err := f.Collect(f.Context(), keep)
	require.NoError(f, err)
	return deleted
}

func TestByDefaultAFloodCostsOnlyItsOwnNamespace(t *testing.T) {
	f := newFixture(t, Options{})
	quiet, loud := f.tenant("quiet"), f.tenant("loud")
	quiet.closedLog("oldest", 100<<20, 20*24*time.Hour)
	for i, id := range []string{"a", "b", "c", "d", "e"} {
		loud.closedLog(id, 256<<20, time.Duration(10-i)*time.Hour)
	}
	assert.Equal(t, []string{"a", "b"}, f.collect(nil))
	assert.Empty(t, f.collect(nil))
}

func TestLogsThatAreNeededCountButStay(t *testing.T) {
	f := newFixture(t, Options{MaxTotal: 1 << 20})
	quiet, loud := f.tenant("quiet"), f.tenant("loud")
	quiet.closedLog("within-its-share", 400<<10, 5*time.Hour)
	loud.closedLog("paused", 2<<20, 4*time.Hour)
	loud.closedLog("ended", 8<<10, 3*time.Hour)
	loud.closedLog("just-ended", 8<<10, 0)
	loud.commands(loud.create("running"), 1)
	require.NoError(t, os.Chtimes(loud.path("running"), time.Time{}, time.Now().Add(-6*time.Hour)))
	assert.Equal(t, []string{"ended"}, f.collect(map[string]bool{"paused": true}))
	assert.True(t, loud.IsFull("paused"))
	assert.False(t, loud.IsFull("just-ended"))
}

func TestARetentionThatIsSetIsKept(t *testing.T) {
	f := newFixture(t, Options{Retention: 24 * time.Hour})
	f.closedLog("large", 2*defaultMaxTotal, time.Hour)
	assert.Empty(t, f.collect(nil))
}

func TestRemove(t *testing.T) {
	f := newFixture(t, Options{})
	l := f.create("a")
	f.commands(l, 1)
	require.ErrorIs(t, f.Remove("a"), ErrInUse)
	require.NoError(t, l.Close("closed"))
	require.ErrorIs(t, f.tenant("other").Remove("a"), ErrNotFound)
	require.ErrorIs(t, f.tenant("other").Remove("../a"), ErrNotFound)
	require.NoError(t, f.Remove("a"))
	assert.NoFileExists(t, f.path("a"))
	assert.ErrorIs(t, f.Remove("a"), ErrNotFound)
}
