package jailfs

import (
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
)

// measure is what the quota should say of a directory in which nothing is open.
func measure(t *testing.T, dir string) (total int64) {
	var counted []fs.FileInfo
	require.NoError(t, filepath.Walk(dir, func(path string, info fs.FileInfo, err error) error {
		if err != nil || path == dir {
			return err
		}
		total += entryCost
		if info.Mode().IsRegular() &&
			!slices.ContainsFunc(counted, func(other fs.FileInfo) bool { return os.SameFile(info, other) }) {
			total, counted = total+info.Size(), append(counted, info)
		}
		return nil
	}))
	return total
}

func TestTheQuotaMatchesTheDisk(t *testing.T) {
	const limit = 64 << 10
	names := []string{"/a", "/b", "/c", "/a/x", "/b/x", "/../a", "/c/../b"}
	flags := []int{os.O_CREATE, os.O_CREATE | os.O_TRUNC, os.O_CREATE | os.O_APPEND, os.O_CREATE | os.O_EXCL, 0}
	for seed := range uint64(100) {
		random, dir := rand.New(rand.NewPCG(seed, 0)), t.TempDir()
		name := func() string { return names[random.IntN(len(names))] }
		fsys, err := New(dir, "", limit, nil)
		require.NoError(t, err)
		var open []*File
		for range 200 {
			// Most of these fail, which must cost nothing.
			switch choice := random.IntN(11); {
			case choice < 2:
				if file, err := fsys.Open(name(), os.O_RDWR|flags[random.IntN(len(flags))], 0o644, true); err == nil {
					open = append(open, file)
				}
			case choice == 2:
				_ = fsys.Remove(name())
			case choice == 3:
				_, _ = fsys.Rename(name(), name()), fsys.Replace(name(), name())
			case choice == 4:
				_ = fsys.Link(name(), name())
			case choice == 5:
				_ = fsys.Symlink(name(), name())
			case choice == 6:
				_ = fsys.Mkdir(name(), 0o755)
			case len(open) == 0:
			case choice == 7:
				_, _ = open[random.IntN(len(open))].Write(make([]byte, random.IntN(limit/2)))
			case choice == 8:
				_, _ = open[random.IntN(len(open))].WriteAt([]byte{1}, random.Int64N(2*limit))
			case choice == 9:
				_ = open[random.IntN(len(open))].Truncate(random.Int64N(limit))
			default:
				require.NoError(t, open[0].Close())
				open = open[1:]
			}
			require.LessOrEqual(t, measure(t, dir), fsys.quota.used, "seed %d", seed)
			require.LessOrEqual(t, fsys.quota.used, int64(limit), "seed %d", seed)
		}
		for _, file := range open {
			require.NoError(t, file.Close())
		}
		require.Equal(t, measure(t, dir), fsys.quota.used, "seed %d", seed)
		fsys.Close(fs.ErrClosed)
	}
}

func TestPathsAreBounded(t *testing.T) {
	fsys, err := New(t.TempDir(), "", 0, nil)
	require.NoError(t, err)
	defer fsys.Close(fs.ErrClosed)
	levels := 0
	for ; err == nil; levels++ {
		err = fsys.Mkdir(strings.Repeat("/d", levels+1), 0o755)
	}
	require.ErrorIs(t, err, syscall.ENAMETOOLONG)
	require.Equal(t, maxDepth, levels-2, "the directories above the deepest name")
	_, err = fsys.Stat(strings.Repeat("/d/..", maxSteps))
	require.ErrorIs(t, err, syscall.ENAMETOOLONG)

	require.NoError(t, fsys.Mkdir("/0", 0o755))
	for hops := 1; hops <= maxLinkHops+1; hops++ {
		_, err = fsys.Stat(strconv.Itoa(hops - 1))
		require.NoError(t, err)
		require.NoError(t, fsys.Symlink(strconv.Itoa(hops-1), strconv.Itoa(hops)))
	}
	_, err = fsys.Stat(strconv.Itoa(maxLinkHops + 1))
	require.ErrorIs(t, err, syscall.ELOOP)
}

func TestOpenFilesAreBounded(t *testing.T) {
	fsys, err := New(t.TempDir(), "", 0, nil)
	require.NoError(t, err)
	defer fsys.Close(fs.ErrClosed)
	for range MaxOpenFiles {
		_, err := fsys.Open("/", os.O_RDONLY, 0, true)
		require.NoError(t, err)
	}
	_, err = fsys.Open("/", os.O_RDONLY, 0, true)
	require.ErrorIs(t, err, syscall.EMFILE)
}
