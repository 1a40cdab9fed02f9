package wasm

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"slices"
	"sync"

	"github.com/tetratelabs/wazero"
	"github.com/tetratelabs/wazero/imports/wasi_snapshot_preview1"

	"github.com/sandbox/sandbox/internal/hostfs"
	"github.com/sandbox/sandbox/provider"
)

const (
	maxModuleSize = 256 << 20
	// maxIdleModules is how many that no sandbox uses stay in memory.
	maxIdleModules = 8
)

// A compiler turns modules into machine code, once for all sandboxes.
type compiler struct {
	runtime wazero.Runtime
	// compiling has one module in the compiler at a time, since no limit reaches in there.
	compiling sync.Mutex

	mu      sync.Mutex
	modules map[[sha256.Size]byte]*module
	idle    []*module // oldest first
}

type module struct {
	digest [sha256.Size]byte
	// These belong to compiler.mu. The origin is the last file that was seen to hold it.
	users  int
	origin origin

	ready chan struct{}
	code  wazero.CompiledModule // set, or err is, before ready is closed
	err   error
}

type origin struct {
	path  string
	stamp hostfs.Stamp
}

func newCompiler(ctx context.Context, cacheDir string) (*compiler, error) {
	cache, err := wazero.NewCompilationCacheWithDir(filepath.Join(cacheDir, "wasm"))
	if err != nil {
		return nil, err
	}
	config := wazero.NewRuntimeConfig().WithCompilationCache(cache).WithCloseOnContextDone(true).WithDebugInfoEnabled(false)
	c := &compiler{runtime: wazero.NewRuntimeWithConfig(ctx, config), modules: map[[sha256.Size]byte]*module{}}
	return c, errors.Join(installWASI(ctx, c.runtime), installEgress(ctx, c.runtime))
}

func checkSize(size int64) error {
	if size > maxModuleSize {
		return fmt.Errorf("%w: it is larger than %d MiB", provider.ErrLimit, maxModuleSize>>20)
	}
	return nil
}

func readModule(r io.Reader, size int64) ([]byte, error) {
	if err := checkSize(size); err != nil {
		return nil, err
	}
	binary := make([]byte, size)
	_, err := io.ReadFull(r, binary)
	return binary, err
}

// acquire returns a compiled module, which the caller must release. It calls
// slow first if there is work to wait for. That work outlives ctx, since
// another sandbox may be waiting for it too, so unneeded says when binary is let go.
func (c *compiler) acquire(ctx context.Context, binary []byte, slow, unneeded func()) (*module, error) {
	digest := sha256.Sum256(binary)
	c.mu.Lock()
	m, known := c.modules[digest]
	if !known {
		m = &module{digest: digest, users: 1, ready: make(chan struct{})}
		c.modules[digest] = m
		go func() {
			defer c.release(m)
			defer close(m.ready)
			defer unneeded()
			m.code, m.err = c.compile(context.WithoutCancel(ctx), binary)
		}()
	}
	c.use(m)
	c.mu.Unlock()

	if known {
		unneeded()
	} else {
		slow()
	}
	var err error
	select {
	case <-m.ready:
		err = m.err
	case <-ctx.Done():
		err = ctx.Err()
	}
	if err != nil {
		c.release(m)
		return nil, err
	}
	return m, nil
}

// use needs the lock.
func (c *compiler) use(m *module) {
	m.users++
	c.idle = slices.DeleteFunc(c.idle, func(other *module) bool { return other == m })
}

// acquireUnread spares a file that has not changed from being read and hashed. It returns nil for any other.
func (c *compiler) acquireUnread(from origin) *module {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, m := range c.modules {
		if m.origin == from {
			c.use(m)
			return m
		}
	}
	return nil
}

func (c *compiler) remember(m *module, from origin) {
	c.mu.Lock()
	defer c.mu.Unlock()
	m.origin = from
}

func (c *compiler) release(m *module) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if m.users--; m.users > 0 {
		return
	}
	if m.err != nil {
		delete(c.modules, m.digest)
		return
	}
	if c.idle = append(c.idle, m); len(c.idle) > maxIdleModules {
		oldest := c.idle[0]
		c.idle = slices.Delete(c.idle, 0, 1)
		delete(c.modules, oldest.digest)
		oldest.code.Close(context.Background())
	}
}

func (c *compiler) compile(ctx context.Context, binary []byte) (code wazero.CompiledModule, err error) {
	defer func() {
		if failure := recover(); failure != nil {
			err = fmt.Errorf("the compiler failed on it: %v", failure)
		}
	}()
	if binary, err = harden(binary); err != nil {
		return nil, err
	}
	c.compiling.Lock()
	defer c.compiling.Unlock()
	if code, err = c.runtime.CompileModule(ctx, binary); err != nil {
		return nil, err
	}
	if err := c.checkCommand(code); err != nil {
		code.Close(ctx)
		return nil, err
	}
	return code, nil
}

func (c *compiler) checkCommand(code wazero.CompiledModule) error {
	if _, ok := code.ExportedFunctions()["_start"]; !ok {
		return errors.New("it exports no _start function, so it is not a WASI command")
	}
	for _, function := range code.ImportedFunctions() {
		from, name, _ := function.Import()
		switch host := c.runtime.Module(from); {
		case from != wasi_snapshot_preview1.ModuleName && from != egressModule:
			return fmt.Errorf("it imports %.60q from %.60q, and only WASI preview 1 is provided", name, from)
		case host.ExportedFunctionDefinitions()[name] == nil:
			return fmt.Errorf("it imports %.60q from %q, which has no such function", name, from)
		}
	}
	return nil
}
