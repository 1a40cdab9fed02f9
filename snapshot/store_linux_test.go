package snapshot_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/snapshot"
)

// growTree makes every kind of file, at random. An attempt that the system refuses is skipped.
func growTree(random *rand.Rand, top string) {
	dirs, files := []string{top}, []string{top}
	for i := range 60 {
		parent := dirs[random.IntN(len(dirs))]
		prefixes := []string{"f", "\xff\n", " ", ".wh.", strings.Repeat("n", 250)}
		path := filepath.Join(parent, fmt.Sprint(prefixes[random.IntN(5)], i))
		switch random.IntN(9) {
		case 0, 1:
			_ = os.Mkdir(path, 0o755)
			dirs = append(dirs, path)
		case 2:
			_ = os.Symlink("../\xfe", path)
		case 3:
			_ = os.Link(files[random.IntN(len(files))], path)
		case 4:
			_ = unix.Mknod(path, []uint32{unix.S_IFIFO, unix.S_IFSOCK, unix.S_IFCHR, unix.S_IFBLK}[random.IntN(4)]|0o600,
				int(unix.Mkdev(240, uint32(i))))
		case 5:
			_ = os.WriteFile(path, noise(byte(i), random.IntN(5000)), 0o644)
			_ = os.Truncate(path, 3<<20+1)
		default:
			_ = os.WriteFile(path, noise(byte(i), random.IntN(1<<random.IntN(20))), 0o644)
		}
		files = append(files, path)
	}
	for _, path := range slices.Backward(files) {
		_ = os.Lchown(path, random.IntN(70000), random.IntN(70000))
		_ = unix.Lsetxattr(path, "user.note", noise(0, random.IntN(3)), 0)
		if info, err := os.Lstat(path); err == nil && info.Mode()&fs.ModeSymlink == 0 {
			_ = unix.Chmod(path, random.Uint32()&0o7777)
		}
		when := unix.Timespec{Sec: random.Int64N(1<<33) - 1<<30, Nsec: random.Int64N(1e9)}
		_ = unix.UtimesNanoAt(unix.AT_FDCWD, path, []unix.Timespec{when, when}, unix.AT_SYMLINK_NOFOLLOW)
	}
}

func TestAnyTreeComesBackExactly(t *testing.T) {
	testenv.NeedRoot(t)
	here, there := newStore(t, snapshot.Options{}), newStore(t, snapshot.Options{})
	for seed := range uint64(10) {
		dir := testenv.TempDir(t)
		growTree(rand.New(rand.NewPCG(seed, 0)), dir)
		id, want := here.save(dir), describe(t, dir)
		here.requireHolds(id, want)

		var archive bytes.Buffer
		require.NoError(t, here.Export(t.Context(), id, &archive))
		imported, err := there.Import(t.Context(), &archive)
		require.NoError(t, err)
		require.Equal(t, id, imported)
		there.requireHolds(id, want)
	}
}

func TestEqualPartsAreKeptOnce(t *testing.T) {
	s, large := newStore(t, snapshot.Options{}), noise(1, 16<<20)
	s.save(treeOf(t, map[string][]byte{"a": large, "b": large, "text": bytes.Repeat([]byte("compressible "), 1<<20)}))
	first := s.size()
	assert.Less(t, first, int64(17<<20))
	s.save(treeOf(t, map[string][]byte{"moved": slices.Insert(large, 1000, 'x')}))
	assert.Less(t, s.size()-first, int64(5<<20), "an insertion moves few cuts")
}

func TestAFlippedBitIsNeverServed(t *testing.T) {
	s, random := newStore(t, snapshot.Options{}), rand.New(rand.NewPCG(1, 0))
	earlierDir := treeOf(t, map[string][]byte{"other": noise(1, 100)})
	earlier, earlierPack := s.save(earlierDir), s.packs()[0]
	id := s.save(treeOf(t, map[string][]byte{"d/noise": noise(2, 300), "d/text": bytes.Repeat([]byte("text"), 300)}))
	want := describe(t, earlierDir)
	newPacks := slices.DeleteFunc(s.packs(), func(p string) bool { return p == earlierPack })
	for _, path := range append(newPacks, filepath.Join(s.dir, "manifests", string(id)+".json")) {
		whole, err := os.ReadFile(path)
		require.NoError(t, err)
		good, err := s.extract(id)
		require.NoError(t, err)
		for range 40 {
			damaged := slices.Clone(whole)
			damaged[random.IntN(len(damaged))] ^= 1 << random.IntN(8)
			require.NoError(t, os.WriteFile(path, damaged, 0o600))
			fresh := openStore(t, s.dir, snapshot.Options{})
			if dir, err := fresh.extract(id); err == nil { // zstd has a few bits that mean nothing
				require.Equal(t, describe(t, good), describe(t, dir))
			} else {
				require.ErrorIs(t, err, snapshot.ErrCorrupt)
				left, _ := os.ReadDir(filepath.Dir(dir))
				require.Empty(t, left)
			}
			fresh.requireHolds(earlier, want)
		}
		require.NoError(t, os.WriteFile(path, whole, 0o600))
	}
}

func TestSavingAgainRepairsDamage(t *testing.T) {
	s, dir := newStore(t, snapshot.Options{}), treeOf(t, map[string][]byte{"file": noise(1, 100_000)})
	id := s.save(dir)
	pack, err := os.ReadFile(s.packs()[0])
	require.NoError(t, err)
	pack[50_000] ^= 1
	require.NoError(t, os.WriteFile(s.packs()[0], pack, 0o600))
	s.requireHolds(s.save(dir), describe(t, dir))
	s.collect()
	s.requireHolds(id, describe(t, dir))
}

func TestRetention(t *testing.T) {
	s := newStore(t, snapshot.Options{})
	var ids []snapshot.ID
	for i := range byte(4) {
		ids = append(ids, s.save(treeOf(t, map[string][]byte{"own": noise(i, 1<<20), "shared": noise(9, 1<<20)})))
	}
	stale, used, pinned, young := ids[0], ids[1], ids[2], ids[3]
	require.NoError(t, s.Pin(t.Context(), pinned))
	for id, days := range map[snapshot.ID]int{stale: 31, used: 31, pinned: 400, young: 29} {
		then := time.Now().AddDate(0, 0, -days)
		require.NoError(t, os.Chtimes(filepath.Join(s.dir, "manifests", string(id)+".json"), then, then))
	}
	_, err := s.extract(used)
	require.NoError(t, err)

	collected := s.collect()
	assert.Equal(t, []snapshot.ID{stale}, collected.Expired)
	assert.InDelta(t, 1<<20, collected.Bytes, 1000)
	assert.InDelta(t, 4<<20, s.size(), 5000)
	_, err = s.extract(stale)
	assert.ErrorIs(t, err, snapshot.ErrNotFound)
	for _, id := range ids[1:] {
		_, err := s.extract(id[:6])
		assert.NoError(t, err)
	}
	assert.ErrorIs(t, s.Remove(t.Context(), pinned), snapshot.ErrInUse)
	assert.ErrorIs(t, s.Remove(t.Context(), "../format"), snapshot.ErrNotFound)
}

// Each store has its own locks and index, as a process does. All save the same
// bytes, which a collection may at any time find to be garbage.
func TestCollectionIsSafeBesideSaves(t *testing.T) {
	dir, source := testenv.TempDir(t), treeOf(t, map[string][]byte{"a": noise(1, 1000), "d/b": noise(2, 1000)})
	want := describe(t, source)
	var all sync.WaitGroup
	for range 4 {
		s := openStore(t, dir, snapshot.Options{})
		all.Go(func() {
			for range 15 {
				id, err := s.Save(t.Context(), source, snapshot.SaveOptions{})
				_, collectErr := s.Collect(t.Context())
				out, extractErr := s.extract(id)
				if assert.NoError(t, errors.Join(err, collectErr, extractErr, s.Remove(t.Context(), id))) {
					assert.Equal(t, want, describe(t, out))
				}
			}
		})
	}
	all.Wait()
	s := openStore(t, dir, snapshot.Options{})
	s.collect()
	assert.Empty(t, s.packs())
}

func TestAFailedSaveLeavesNothing(t *testing.T) {
	testenv.NeedRoot(t)
	disk := t.TempDir()
	require.NoError(t, unix.Mount("tmpfs", disk, "tmpfs", 0, "size=2m"))
	defer unix.Unmount(disk, unix.MNT_DETACH) //nolint:errcheck // the clean-up would fail too
	s := openStore(t, disk, snapshot.Options{MaxSize: 6 << 20})
	small := treeOf(t, map[string][]byte{"small": noise(1, 100)})
	earlier, packs := s.save(small), s.packs()
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()

	_, err := s.Save(t.Context(), treeOf(t, map[string][]byte{"large": noise(2, 4<<20)}), snapshot.SaveOptions{})
	assert.ErrorIs(t, err, unix.ENOSPC)
	_, err = s.Save(t.Context(), treeOf(t, map[string][]byte{"zeros": make([]byte, 8<<20)}), snapshot.SaveOptions{})
	assert.ErrorIs(t, err, snapshot.ErrLimit)
	_, err = s.Save(t.Context(), treeOf(t, map[string][]byte{strings.Repeat("d/", 300) + "deep": nil}),
		snapshot.SaveOptions{})
	assert.ErrorIs(t, err, snapshot.ErrLimit)
	_, err = s.Save(cancelled, small, snapshot.SaveOptions{})
	assert.ErrorIs(t, err, context.Canceled)

	list, err := s.List(t.Context())
	require.NoError(t, err)
	assert.Len(t, list, 1)
	assert.Equal(t, packs, s.packs())
	s.requireHolds(earlier, describe(t, small))
	assert.ErrorIs(t, s.Extract(t.Context(), earlier, small), fs.ErrExist)
}

func TestLabelsAreCheckedBeforeAnythingIsRead(t *testing.T) {
	s, many := newStore(t, snapshot.Options{}), map[string]string{}
	save := func(dir string, labels map[string]string) error {
		_, err := s.Save(t.Context(), dir, snapshot.SaveOptions{Labels: labels})
		return err
	}
	for i := range 64 {
		many[fmt.Sprintf("%02d", i)] = strings.Repeat("v", 1022)
	}
	require.NoError(t, save(t.TempDir(), many))
	many["more"] = ""
	assert.ErrorIs(t, save("absent", many), snapshot.ErrLimit)
	assert.ErrorIs(t, save("absent", map[string]string{"k": strings.Repeat("v", 1024)}), snapshot.ErrLimit)
	assert.ErrorContains(t, save("absent", map[string]string{"k": "\x1b"}), "plain text")
}

func TestAKeyMayComeAsItsFileHasIt(t *testing.T) {
	key, err := snapshot.NewKey()
	require.NoError(t, err)
	newStore(t, snapshot.Options{Key: "\ufeff# created: today\r\n" + key + "\r\n\r\n"})
	_, err = snapshot.Open(t.TempDir(), snapshot.Options{Key: key[:30]})
	require.Error(t, err)
	assert.NotContains(t, err.Error(), key[16:30])
}
