package wasm

import (
	"context"
	"fmt"
	"os"

	"github.com/tetratelabs/wazero"
)

// BreakWorker is a variable that makes this test binary exit before it can become a worker, as a package of the
// calling program might.
const BreakWorker = "WASM_TEST_EXIT_EARLY"

var _ = func() bool {
	if os.Getenv(BreakWorker) != "" {
		fmt.Println("the database is locked")
		os.Exit(1)
	}
	return true
}()

// CountChecks hardens a module that imports nothing, runs it, and returns how often it called the host's check.
func CountChecks(ctx context.Context, module []byte) (count int, _ error) {
	prepared, err := harden(module, unlimited)
	if err != nil {
		return 0, err
	}
	runtime := wazero.NewRuntime(ctx)
	defer runtime.Close(ctx)
	_, err = runtime.NewHostModuleBuilder(checkModule).
		NewFunctionBuilder().WithFunc(func() { count++ }).Export(checkFunction).
		Instantiate(ctx)
	if err != nil {
		return 0, err
	}
	_, err = runtime.Instantiate(ctx, prepared.binary)
	return count, err
}
