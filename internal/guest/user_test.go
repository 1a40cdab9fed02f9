//go:build linux

package guest

import (
	"fmt"
	"os"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/provider"
)

func TestAUserIsResolvedInTheImagesFiles(t *testing.T) {
	root := t.TempDir()
	require.NoError(t, os.CopyFS(root, fstest.MapFS{
		"etc/passwd": {Data: []byte("root:x:0:0::/root:/bin/sh\nann:x:1000:100::/home/ann:/bin/sh\n")},
		"etc/group":  {Data: []byte("users:x:100:\nstaff:x:50:ann\n")},
	}))
	ann := identity{uid: 1000, gid: 100, groups: []int{50}, home: "/home/ann"}
	for spec, want := range map[string]identity{
		"":          {home: "/root"},
		"ann":       ann,
		"1000":      ann,
		"ann:staff": {uid: 1000, gid: 50, home: "/home/ann"},
		"7:8":       {uid: 7, gid: 8, home: "/"},
	} {
		got, err := lookUpUserIn(root, spec)
		require.NoError(t, err, spec)
		assert.Equal(t, fmt.Sprint(want), fmt.Sprint(got), spec) // as text, no groups and an empty list are equal
	}
	for _, spec := range []string{"bob", "ann:wheel"} {
		_, err := lookUpUserIn(root, spec)
		assert.ErrorIs(t, err, provider.ErrUnknownUser, spec)
	}
}

func TestAFIFOInPlaceOfTheUserDatabaseDoesNotBlock(t *testing.T) {
	root := t.TempDir()
	require.NoError(t, os.Mkdir(root+"/etc", 0o755))
	require.NoError(t, unix.Mkfifo(root+"/etc/passwd", 0o644))
	user, err := lookUpUserIn(root, "7")
	require.NoError(t, err)
	assert.Equal(t, 7, user.uid)
}

func TestACallWithoutAUserGetsTheDefault(t *testing.T) {
	d := &defaults{user: identity{uid: 1000, gid: 100}}
	user, err := d.resolveUser("")
	require.NoError(t, err)
	assert.Equal(t, d.user, user)
}
