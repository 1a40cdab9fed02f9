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

	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/provider"
)

const (
	maxModuleSize = 256 << 20
	// maxIdleModules is how many modules that no sandbox uses stay in memory.
	maxIdleModules = 8
	// maxIdleGuestSize bounds the idle modules that came from no image, since no sandbox is charged for them any more.
	maxIdleGuestSize = 32 << 20
	// minCopies is how many copies of a module it takes to rewrite and compile it, at the very least.
	minCopies = 3
	// codeDir is wazero's directory in the cache.
	codeDir = "wasm"
)

// A compiler turns modules into machine code, once for all sandboxes. A worker process writes the code to the
// cache, and runtime loads it from there.
type compiler struct {
	runtime   wazero.Runtime
	cacheDir  string
	inProcess bool

	mu      sync.Mutex // guards modules and idle
	modules map[[sha256.Size]byte]*module
	idle    []*module // oldest first
}

// A module is one WebAssembly binary, identified by its digest, and its compiled code.
type module struct {
	digest [sha256.Size]byte
	// building is held by whoever is compiling or loading the module.
	building ctxMutex

	// users and origin are guarded by compiler.mu. origin is the last file of an image that was seen to hold the module.
	users  int
	origin origin

	// code and the sizes are set once, under compiler.mu. Whoever has acquired the module may read them without the lock.
	code wazero.CompiledModule
	// size is the memory that code takes, and instanceSize what each command adds besides its memory and stack.
	size, instanceSize int64
}

// An origin is one version of a file of an image.
type origin struct {
	path  string
	stamp hostfs.Stamp
}

// newCompiler returns a compiler whose runtime has the host's modules: WASI, egress and the stack check.
func newCompiler(ctx context.Context, cacheDir string) (*compiler, error) {
	runtime, err := newRuntime(ctx, filepath.Join(cacheDir, codeDir))
	if err != nil {
		return nil, err
	}
	c := &compiler{runtime: runtime, cacheDir: cacheDir, modules: map[[sha256.Size]byte]*module{}}
	if err := installWASI(ctx, runtime); err != nil {
		return nil, err
	}
	if err := installEgress(ctx, runtime); err != nil {
		return nil, err
	}
	if err := installStackCheck(ctx, runtime); err != nil {
		return nil, err
	}
	return c, nil
}

// newRuntime returns a runtime that keeps its machine code in dir. It does not watch contexts, since hardened code
// does. A change of its settings needs a new codeVersion.
func newRuntime(ctx context.Context, dir string) (wazero.Runtime, error) {
	cache, err := wazero.NewCompilationCacheWithDir(dir)
	if err != nil {
		return nil, err
	}
	config := wazero.NewRuntimeConfig().WithCompilationCache(cache).WithDebugInfoEnabled(false)
	return wazero.NewRuntimeWithConfig(ctx, config), nil
}

func checkSize(size int64) error {
	if size > maxModuleSize {
		return fmt.Errorf("%w: the module is larger than %d MiB", provider.ErrLimit, maxModuleSize>>20)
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

// acquire returns a compiled module, which the caller must release. It calls slow first if there is work to
// wait for. The caller has charged the bytes of binary to payer, and acquire refunds them.
func (c *compiler) acquire(ctx context.Context, binary []byte, payer *account, slow func()) (*module, error) {
	defer payer.memory.give(int64(len(binary)))
	m := c.lookUp(sha256.Sum256(binary))
	if c.isLoaded(m) {
		return m, nil
	}
	slow()
	if err := c.build(ctx, m, binary, payer); err != nil {
		c.release(m)
		return nil, err
	}
	return m, nil
}

// lookUp adds a user to the module with that digest, which may not be loaded yet.
func (c *compiler) lookUp(digest [sha256.Size]byte) *module {
	c.mu.Lock()
	defer c.mu.Unlock()
	m, known := c.modules[digest]
	if !known {
		m = &module{digest: digest, building: newCtxMutex()}
		c.modules[digest] = m
	}
	c.useLocked(m)
	return m
}

func (c *compiler) isLoaded(m *module) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return m.code != nil
}

// build compiles and loads m within payer's memory. If that fails, the next caller that waits for m tries with
// its own memory.
func (c *compiler) build(ctx context.Context, m *module, binary []byte, payer *account) error {
	if err := payer.compiling.lock(ctx); err != nil {
		return err
	}
	defer payer.compiling.unlock()
	if err := m.building.lock(ctx); err != nil {
		return err
	}
	if c.isLoaded(m) {
		m.building.unlock()
		return nil
	}
	prepared, cost, err := c.prepare(ctx, binary, payer.memory)
	if err != nil {
		m.building.unlock()
		return err
	}

	// Loading cannot be interrupted, so it may outlast ctx. It does only a part of what the worker has done.
	c.lookUp(m.digest) // the goroutine is a user of m too
	loaded := make(chan error, 1)
	go func() {
		err := c.load(context.WithoutCancel(ctx), m, prepared, cost)
		payer.memory.give(cost.Peak)
		m.building.unlock()
		c.release(m)
		loaded <- err
	}()
	select {
	case err := <-loaded:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// prepare rewrites a module and sees that its code is in the cache. On success, cost.Peak is charged to memory.
func (c *compiler) prepare(ctx context.Context, binary []byte, memory *budget) (hardened, compileCost, error) {
	available := memory.available()
	prepared, err := harden(binary, available/minCopies)
	if errors.Is(err, errTooLarge) {
		err = errNoRoom(available)
	}
	if err != nil {
		return hardened{}, compileCost{}, err
	}
	cost := compileCost{Size: int64(len(prepared.binary))}
	if !c.inProcess {
		cost, err = c.precompile(ctx, prepared.binary, memory)
		if err != nil {
			return hardened{}, compileCost{}, err
		}
	}
	if !memory.take(cost.Peak) {
		return hardened{}, compileCost{}, errNoRoom(memory.available())
	}
	return prepared, cost, nil
}

// load has the runtime load a prepared module, normally from the cache, and completes m.
func (c *compiler) load(ctx context.Context, m *module, prepared hardened, cost compileCost) error {
	code, err := compileModule(ctx, c.runtime, prepared.binary)
	if err != nil {
		return err
	}
	if err := c.checkCommand(code); err != nil {
		code.Close(ctx)
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	m.code = code
	m.size = cost.Size + prepared.entryCodeSize
	m.instanceSize = prepared.instanceSize
	return nil
}

// compileModule is [wazero.Runtime.CompileModule], with a panic turned into an error.
func compileModule(ctx context.Context, runtime wazero.Runtime, binary []byte) (_ wazero.CompiledModule, err error) {
	defer func() {
		if failure := recover(); failure != nil {
			err = fmt.Errorf("the compiler failed on the module: %v", failure)
		}
	}()
	return runtime.CompileModule(ctx, binary)
}

// useLocked adds a user to m, which is then no longer idle.
func (c *compiler) useLocked(m *module) {
	m.users++
	c.idle = slices.DeleteFunc(c.idle, func(other *module) bool { return other == m })
}

// acquireUnchanged acquires the module of a file that has not changed since it was loaded, which saves reading
// and hashing the file. It returns nil for any other file.
func (c *compiler) acquireUnchanged(from origin) *module {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, m := range c.modules {
		if m.origin == from {
			c.useLocked(m)
			return m
		}
	}
	return nil
}

// setOrigin records the file that m was read from, for acquireUnchanged.
func (c *compiler) setOrigin(m *module, from origin) {
	c.mu.Lock()
	defer c.mu.Unlock()
	m.origin = from
}

// release removes a user from m. A loaded module with no users becomes idle.
func (c *compiler) release(m *module) {
	c.mu.Lock()
	defer c.mu.Unlock()
	m.users--
	if m.users > 0 {
		return
	}
	if m.code == nil {
		delete(c.modules, m.digest)
		return
	}
	c.idle = append(c.idle, m)
	c.trimIdleLocked()
}

// trimIdleLocked keeps the newest idle modules that fit in maxIdleModules and maxIdleGuestSize.
func (c *compiler) trimIdleLocked() {
	var kept []*module
	var guestSize int64
	for _, m := range slices.Backward(c.idle) {
		var size int64
		if m.origin.path == "" {
			size = m.size
		}
		if len(kept) == maxIdleModules || guestSize+size > maxIdleGuestSize {
			delete(c.modules, m.digest)
			m.code.Close(context.Background())
			continue
		}
		kept = append(kept, m)
		guestSize += size
	}
	slices.Reverse(kept)
	c.idle = kept
}

// checkCommand refuses a module that has no entry point, or imports a function that the host lacks.
func (c *compiler) checkCommand(code wazero.CompiledModule) error {
	if _, ok := code.ExportedFunctions()["_start"]; !ok {
		return errors.New("the module exports no _start function, so it is not a WASI command")
	}
	for _, function := range code.ImportedFunctions()[addedImports:] {
		from, name, _ := function.Import()
		switch host := c.runtime.Module(from); {
		case from != wasi_snapshot_preview1.ModuleName && from != egressModule:
			return fmt.Errorf("the module imports %.60q from %.60q, and only WASI preview 1 is provided", name, from)
		case host.ExportedFunctionDefinitions()[name] == nil:
			return fmt.Errorf("the module imports %.60q from %q, which has no such function", name, from)
		}
	}
	return nil
}
