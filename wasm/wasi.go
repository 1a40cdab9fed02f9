package wasm

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"syscall"

	"github.com/tetratelabs/wazero"
	"github.com/tetratelabs/wazero/api"
	"github.com/tetratelabs/wazero/experimental/sys"
	"github.com/tetratelabs/wazero/imports/wasi_snapshot_preview1"
	wazerosys "github.com/tetratelabs/wazero/sys"

	"github.com/sandbox/sandbox/internal/engine/jailfs"
	"github.com/sandbox/sandbox/internal/sys/fileops"
)

// exactErrnos are WASI's numbers for the errors that wazero would report as EIO.
var exactErrnos = map[syscall.Errno]uint64{
	syscall.EBUSY: 10, syscall.EDQUOT: 19, syscall.EFBIG: 22, syscall.EMFILE: 33, syscall.EMLINK: 34, syscall.ENFILE: 41,
	syscall.ENOMEM: 48, syscall.ENOSPC: 51, syscall.EOVERFLOW: 61, syscall.ESTALE: 72, syscall.ETXTBSY: 74,
	syscall.EXDEV: 75,
}

// WASI's numbers for EBADF and EFAULT.
const (
	wasiBadFile = 8
	wasiFault   = 21
)

type wasiFSKey struct{}

// installWASI provides wazero's WASI functions, each behind [guard].
func installWASI(ctx context.Context, runtime wazero.Runtime) error {
	stock, err := wasi_snapshot_preview1.NewBuilder(runtime).Compile(ctx)
	if err != nil {
		return err
	}
	definitions := stock.ExportedFunctions()
	functions := map[string]api.GoModuleFunction{}
	for name, def := range definitions {
		function, ok := def.GoFunction().(api.GoModuleFunction)
		if !ok {
			return errors.New("unexpected signature of " + name)
		}
		functions[name] = function
	}
	functions["poll_oneoff"] = pollFiles(functions["poll_oneoff"], functions["fd_fdstat_get"])
	builder := runtime.NewHostModuleBuilder(wasi_snapshot_preview1.ModuleName)
	for name, def := range definitions {
		guarded := guard(name, functions[name])
		builder.NewFunctionBuilder().WithGoModuleFunction(guarded, def.ParamTypes(), def.ResultTypes()).Export(name)
	}
	_, err = builder.Instantiate(ctx)
	return err
}

// stopIfKilled ends a command from inside a host function.
func stopIfKilled(ctx context.Context) {
	if ctx.Err() != nil {
		panic(wazerosys.NewExitError(wazerosys.ExitCodeContextCanceled))
	}
}

// guard wraps a WASI function. The wrapper ends a killed command, bounds fd_renumber, and returns exact error numbers.
func guard(name string, function api.GoModuleFunction) api.GoModuleFunc {
	renumbers := name == "fd_renumber"
	return func(ctx context.Context, module api.Module, stack []uint64) {
		stopIfKilled(ctx)
		if renumbers && api.DecodeU32(stack[1]) > 2*jailfs.MaxOpenFiles {
			stack[0] = wasiBadFile // wazero would grow its table to that size
			return
		}
		function.Call(ctx, module, stack)
		if guestFS, ok := ctx.Value(wasiFSKey{}).(*wasiFS); ok && guestFS.exactErrno != 0 {
			if stack[0] != 0 {
				stack[0] = guestFS.exactErrno
			}
			guestFS.exactErrno = 0
		}
	}
}

// errno converts err for wazero, and leaves WASI's exact number in w.exactErrno if wazero lacks one.
func (w *wasiFS) errno(err error) sys.Errno {
	if err == nil || errors.Is(err, io.EOF) {
		return 0
	}
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		w.exactErrno = exactErrnos[errno]
	} else if errors.Is(err, fs.ErrInvalid) {
		return sys.EINVAL
	}
	return sys.UnwrapOSError(fileops.Cause(err))
}
