package merkle

import (
	"fmt"
	"io/fs"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/provider"
)

// newCensus returns a Census that has been given the top directory.
func newCensus(t *testing.T) *Census {
	c := new(Census)
	addDir(t, c, ".", 0)
	return c
}

func addFile(t *testing.T, c *Census, path string, size int) {
	require.NoError(t, c.Entry(provider.Entry{Path: path}))
	require.NoError(t, c.Data(make([]byte, size)))
}

// addDir adds a directory with the given number of empty files, and returns the weight of all those names.
func addDir(t *testing.T, c *Census, path string, files int) (weight int64) {
	require.NoError(t, c.Entry(provider.Entry{Path: path, Mode: fs.ModeDir}))
	weight = int64(nodeCost + len(path))
	for i := range files {
		name := fmt.Sprint(path, "/file", i)
		require.NoError(t, c.Entry(provider.Entry{Path: name}))
		weight += int64(nodeCost + len(name))
	}
	return weight
}

func TestCensusCountsContentsForEachNameAndNoHoles(t *testing.T) {
	const perName = entryCost + nodeCost + 1 // each path has one letter
	c := newCensus(t)
	addFile(t, c, "a", 1000)
	require.NoError(t, c.Hole(1<<30))
	require.NoError(t, c.Data(make([]byte, 500)))
	assert.EqualValues(t, 2*perName+1500, c.Size)

	require.NoError(t, c.Entry(provider.Entry{Path: "b", SameAs: "a"}))
	assert.EqualValues(t, 3*perName+2*1500, c.Size)
}

func TestCensusRefusesContentsWithoutAFile(t *testing.T) {
	assert.ErrorIs(t, new(Census).Data([]byte("x")), errMisplaced)
}

func TestLargestReturnsTheFewestFilesThatAreEnough(t *testing.T) {
	const perFile = entryCost + nodeCost
	c := newCensus(t)
	addFile(t, c, "small", 10)
	addFile(t, c, "large", 50_000)
	addFile(t, c, "linked", 30_000)
	require.NoError(t, c.Entry(provider.Entry{Path: "link", SameAs: "linked"}))

	assert.Empty(t, c.Largest(0))
	assert.Equal(t, []string{"linked"}, c.Largest(60_000+perFile), "a file counts once for each name")
	assert.Equal(t, []string{"linked", "large"}, c.Largest(60_000+perFile+1))
	assert.Equal(t, []string{"linked", "large", "small"}, c.Largest(110_010+3*perFile))
	assert.Nil(t, c.Largest(110_010+3*perFile+1))
}

func TestCensusForgetsSmallFilesToBoundItsMemory(t *testing.T) {
	c := newCensus(t)
	addFile(t, c, "large", 1000)
	long := strings.Repeat("n", maxRemembered/32)
	for i := range 48 {
		addFile(t, c, fmt.Sprint(i, long), 1)
		require.LessOrEqual(t, c.remembered, maxRemembered+nodeCost+len(long)+2)
	}
	assert.Less(t, len(c.sizes), 48)
	assert.Equal(t, []string{"large"}, c.Largest(1000))
}

func TestMostCrowdedDescendsWhileOneDirectoryHasMostNames(t *testing.T) {
	c := newCensus(t)
	addDir(t, c, "docs", 20)
	want := addDir(t, c, "web", 2)
	want += addDir(t, c, "web/modules", 0)
	for _, name := range []string{"a", "b", "c"} {
		want += addDir(t, c, "web/modules/"+name, 10)
	}
	addDir(t, c, "website", 5) // its name starts like that of web

	path, weight := c.MostCrowded()
	assert.Equal(t, "web/modules", path)
	assert.Equal(t, want, weight)
}

func TestMostCrowdedIsEmptyWithoutASubdirectory(t *testing.T) {
	flat := newCensus(t)
	addFile(t, flat, "file", 1)
	for _, c := range []*Census{new(Census), flat} {
		path, weight := c.MostCrowded()
		assert.Empty(t, path)
		assert.Zero(t, weight)
	}
}
