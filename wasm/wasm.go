// Package wasm runs WASI preview 1 commands on wazero, inside the calling
// process. It needs nothing installed, and works on every system that Go does.
//
// An image is a .wasm file or a directory of them, and each is a command named
// after its file. A module that is in the sandbox's own filesystem runs too, by
// its path. A command has files, clocks and randomness, and through package
// wasmhttp what its egress policy allows.
//
// Each new module is compiled in a short-lived copy of the calling program, so
// that the sandbox's memory limit and timeouts hold for the compiler too. The
// copy never reaches main. It does initialize the packages that Go orders
// before this one; see [Options.CompileInProcess].
package wasm

import (
	"context"
	"fmt"
	"runtime/debug"
	"sync"

	"github.com/sandbox/sandbox/provider"
)

// Options configure the provider.
type Options struct {
	// CompileInProcess compiles modules in the calling process, where no limit or timeout can stop the compiler.
	// It is for trusted modules in a program that cannot be started a second time: a shared library, or one whose
	// packages have initializers that must run only once.
	CompileInProcess bool

	_ [0]func() // keeps Options from being compared, so that it can gain fields of any type
}

// New returns the provider, which is named "wasm".
func New(opts Options) provider.Provider {
	return &engine{opts: opts, compilers: map[string]*compiler{}}
}

// An engine is the [provider.Provider].
type engine struct {
	opts Options

	mu        sync.Mutex           // guards compilers
	compilers map[string]*compiler // by cache directory
}

func (*engine) Name() string                  { return "wasm" }
func (*engine) Isolation() provider.Isolation { return provider.Wasm }

func (*engine) Probe(context.Context, provider.Dirs) (provider.Capabilities, error) {
	linuxOnly := provider.Obstacle{Reason: "the engine runs only WASI commands", Remedy: "name a .wasm file as the image"}
	return provider.Capabilities{
		Version: wazeroVersion(), Persistence: provider.Filesystem,
		NoMorePersistence: provider.Obstacle{Reason: "wazero cannot save a running command"},
		Features: []provider.Feature{
			provider.WasmImages, provider.Binds, provider.Egress, provider.MemoryLimit, provider.ProcessLimit,
			provider.DiskLimit, provider.Resize, provider.Growth, provider.CopyOnWrite, provider.DurableFiles,
			provider.ExactLayers,
		},
		Missing: map[provider.Feature]provider.Obstacle{
			provider.OCIImages: linuxOnly, provider.DirImages: linuxOnly, provider.HostImage: linuxOnly,
			provider.ExtendedAttributes: {Reason: "WASI has no call for them"},
			provider.ExactMetadata:      {Reason: "WASI has no call for capabilities, ACLs or FIFOs"},
			provider.CPULimit: {
				Reason: "each command can keep one core busy", Remedy: "bound it with a timeout instead",
			},
		},
	}, nil
}

// wazeroVersion returns the name and, if the build records it, the version of wazero.
func wazeroVersion() string {
	if info, ok := debug.ReadBuildInfo(); ok {
		for _, dep := range info.Deps {
			if dep.Path == "github.com/tetratelabs/wazero" {
				return "wazero " + dep.Version
			}
		}
	}
	return "wazero"
}

func (e *engine) Start(ctx context.Context, cfg provider.Config) (provider.Instance, error) {
	compiler, err := e.compiler(ctx, cfg.Dirs.Cache)
	if err != nil {
		return nil, fmt.Errorf("start wazero: %w", err)
	}
	image, err := loadImage(ctx, compiler, cfg)
	if err != nil {
		return nil, err
	}
	return newInstance(ctx, compiler, image, cfg)
}

// compiler returns the compiler for a cache directory, which it makes at first use.
func (e *engine) compiler(ctx context.Context, cacheDir string) (*compiler, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if c, ok := e.compilers[cacheDir]; ok {
		return c, nil
	}
	c, err := newCompiler(ctx, cacheDir)
	if err != nil {
		return nil, err
	}
	c.inProcess = e.opts.CompileInProcess
	e.compilers[cacheDir] = c
	return c, nil
}

// Reclaim has nothing to do: a sandbox is memory, and files in its directory.
func (*engine) Reclaim(context.Context, provider.Dirs) error { return nil }
