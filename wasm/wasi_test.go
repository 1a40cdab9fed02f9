package wasm

import (
	"context"
	"encoding/binary"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tetratelabs/wazero/api"
	"github.com/tetratelabs/wazero/experimental/sys"

	"github.com/sandbox/sandbox/internal/engine/jailfs"
	"github.com/sandbox/sandbox/provider"
)

// eachLayer runs test with the same few files in the upper layer, and then in the lower.
func eachLayer(t *testing.T, test func(*testing.T, *wasiFS)) {
	for _, layer := range []string{"upper", "lower"} {
		t.Run(layer, func(t *testing.T) {
			dirs := map[string]string{"upper": t.TempDir(), "lower": t.TempDir()}
			in := func(name string) string { return filepath.Join(dirs[layer], name) }
			for _, dir := range []string{"empty", "full/sub", "other"} {
				require.NoError(t, os.MkdirAll(in(dir), 0o755))
			}
			require.NoError(t, os.WriteFile(in("file"), []byte("old"), 0o644))
			require.NoError(t, os.Symlink("empty", in("link")))
			fsys, err := jailfs.New(dirs["upper"], dirs["lower"], 0, nil)
			require.NoError(t, err)
			defer fsys.Close(fs.ErrClosed)
			test(t, &wasiFS{fsys: fsys, open: map[*wasiFile]struct{}{}})
		})
	}
}

func open(t *testing.T, w *wasiFS, path string, flag sys.Oflag) sys.File {
	file, errno := w.OpenFile(path, flag, 0)
	require.Zero(t, errno)
	return file
}

func second[T any](_ T, errno sys.Errno) sys.Errno { return errno }

func TestRenamingOntoADirectory(t *testing.T) {
	eachLayer(t, func(t *testing.T, w *wasiFS) {
		assert.Equal(t, sys.EISDIR, w.Rename("file", "empty"))
		assert.Equal(t, sys.ENOTEMPTY, w.Rename("other", "full"))
		assert.Equal(t, sys.EINVAL, w.Rename("full", "full/sub"))
		assert.Zero(t, w.Rename("full", "empty"))
		assert.Zero(t, second(w.Stat("empty/sub")))
		assert.Equal(t, sys.ENOENT, second(w.Stat("full")))
	})
}

func TestOnlyADirectoryPassesForOne(t *testing.T) {
	eachLayer(t, func(t *testing.T, w *wasiFS) {
		assert.Equal(t, sys.ENOTDIR, second(w.OpenFile("file", sys.O_RDWR|sys.O_DIRECTORY|sys.O_TRUNC, 0)))
		assert.Equal(t, sys.EISDIR, second(w.OpenFile("new/", sys.O_RDWR|sys.O_CREAT, 0)))
		assert.Equal(t, sys.ENOTDIR, w.Rmdir("link/"))
		assert.Equal(t, sys.ENOTDIR, w.Rename("link/", "new"))
		assert.Equal(t, sys.ENOTDIR, w.Rename("file", "new/"))
		assert.Zero(t, w.Rename("empty/", "new/"))
		stat, _ := w.Stat("file")
		assert.EqualValues(t, len("old"), stat.Size)
	})
}

func TestADescriptorKeepsToItsFile(t *testing.T) {
	eachLayer(t, func(t *testing.T, w *wasiFS) {
		reader, buffer := open(t, w, "file", sys.O_RDONLY), make([]byte, 10)
		require.Zero(t, second(reader.Read(buffer[:2])))
		writer := open(t, w, "file", sys.O_WRONLY|sys.O_APPEND|sys.O_SYNC)
		require.Zero(t, second(writer.Write([]byte("new"))))
		n, _ := reader.Read(buffer)
		assert.Equal(t, "dnew", string(buffer[:n]))
		assert.Equal(t, sys.EINVAL, second(reader.Pread(buffer, -1)))
		assert.Equal(t, sys.EINVAL, second(writer.Pwrite(buffer, -1)))

		modified := func() int64 {
			stat, _ := w.Stat("file")
			return stat.Mtim
		}
		assert.Zero(t, reader.Utimens(1e9, 1e9))
		assert.EqualValues(t, 1e9, modified())
		require.Zero(t, w.Unlink("file"))
		assert.Zero(t, reader.Utimens(1e9, 1e9))
		open(t, w, "file", sys.O_WRONLY|sys.O_CREAT)
		assert.Zero(t, reader.Utimens(1e9, 1e9))
		assert.NotEqualValues(t, 1e9, modified())
	})
}

func TestACommandGetsItsRootAtTheLimitOfOpenFiles(t *testing.T) {
	eachLayer(t, func(t *testing.T, w *wasiFS) {
		for range jailfs.MaxOpenFiles {
			open(t, w, "file", sys.O_RDONLY)
		}
		open(t, w, ".", sys.O_RDONLY)
		assert.NotZero(t, second(w.OpenFile(".", sys.O_RDONLY, 0)))
	})
}

// withMemory returns a compiler, and an instance of a module that has only a page of memory.
func withMemory(t *testing.T) (*compiler, api.Module) {
	c, err := newCompiler(t.Context(), t.TempDir())
	require.NoError(t, err)
	t.Cleanup(func() { c.runtime.Close(context.Background()) })
	module, err := c.runtime.Instantiate(t.Context(), []byte(header+"\x05\x03\x01\x00\x01"))
	require.NoError(t, err)
	return c, module
}

func TestPollingAnswersWhatIsReady(t *testing.T) {
	c, module := withMemory(t)
	definitions := c.runtime.Module("wasi_snapshot_preview1").ExportedFunctionDefinitions()
	poll := definitions["poll_oneoff"].GoFunction().(api.GoModuleFunction)
	const clock, eventsAt, countAt = 0, 1024, 2048
	subscriptions := [][2]byte{{clock, 0}, {fileReadable, 0}, {fileWritable, 1}, {fileReadable, 2}, {fileWritable, 9}}
	for i, s := range subscriptions {
		subscription := [subscriptionSize]byte{0: byte(i), subscriptionType: s[0], subscriptionFile: s[1]}
		require.True(t, module.Memory().Write(uint32(i*subscriptionSize), subscription[:]))
	}
	for pending, want := range map[string][]string{"": {"2:0", "3:0", "4:8"}, "input": {"1:0", "2:0", "3:0", "4:8"}} {
		stack := []uint64{0, eventsAt, uint64(len(subscriptions)), countAt}
		poll.Call(context.WithValue(t.Context(), stdinKey{}, &input{
			process: t.Context(), pending: []byte(pending),
		}), module, stack)
		require.Zero(t, stack[0])
		count, _ := module.Memory().ReadUint32Le(countAt)
		events, _ := module.Memory().Read(eventsAt, count*eventSize)
		var got []string
		for event := range slices.Chunk(events, eventSize) {
			assert.Equal(t, subscriptions[event[0]][0], event[eventType])
			got = append(got, fmt.Sprint(event[0], ":", binary.LittleEndian.Uint16(event[eventErrno:])))
		}
		assert.Equal(t, want, got)
	}
}

// Programs have these compiled in, so they must never change.
func TestTheEgressModuleIsFrozen(t *testing.T) {
	c, _ := withMemory(t)
	const i32 = api.ValueTypeI32
	got := map[string]string{}
	for name, def := range c.runtime.Module("sandbox_egress").ExportedFunctionDefinitions() {
		got[name] = fmt.Sprintf("%x:%x", def.ParamTypes(), def.ResultTypes())
	}
	signature := func(params, results int) string {
		return fmt.Sprintf("%x:%x", slices.Repeat([]api.ValueType{i32}, params), slices.Repeat([]api.ValueType{i32}, results))
	}
	assert.Equal(t, map[string]string{
		"connect": signature(4, 1), "read": signature(3, 1), "write": signature(3, 1), "close": signature(1, 0),
	}, got)
	assert.Equal(t, -1, failed)
}

func acceptAll(_ context.Context, _ provider.Destination, accept func() (net.Conn, error)) error {
	_, err := accept()
	return err
}

func TestACommandsConnectionsAreBounded(t *testing.T) {
	_, module := withMemory(t)
	inst := new(instance)
	require.NoError(t, inst.OpenEgress(t.Context(), provider.Gateway{Serve: acceptAll}))
	ctx := context.WithValue(t.Context(), connectionsKey{}, &connections{instance: inst, open: map[int32]net.Conn{}})
	assert.EqualValues(t, failed, connect(ctx, module, 0, maxHostName+1, 80, 0))
	for range maxOpenConns {
		require.Positive(t, connect(ctx, module, 0, maxHostName, 80, 0))
	}
	assert.EqualValues(t, failed, connect(ctx, module, 0, 1, 80, 0))
	disconnect(ctx, 1)
	assert.Positive(t, connect(ctx, module, 0, 1, 80, 0))
}
