package wasm

import (
	"context"
	"errors"
	"reflect"

	"github.com/tetratelabs/wazero"
	"github.com/tetratelabs/wazero/api"
)

// The host function that harden makes every module call, as its function 0. A module may not import it itself.
const (
	checkModule   = "sandbox_internal"
	checkFunction = "check"
)

// stackOverhead is how many times its size a stack is charged. wazero grows a stack by copying it to one of twice the
// size, so the host holds the stack, the smaller ones that await collection, and for a moment the next copy.
const stackOverhead = 3

var (
	errStackOverflow = errors.New("stack overflow: the calls in progress do not fit in the sandbox's memory")
	errStackHidden   = errors.New("this version of wazero does not show the size of a stack, so it cannot be limited")
)

// A callStack is a command's native stack, which wazero keeps on Go's heap. It is charged to the sandbox as it grows.
type callStack struct {
	budget *budget
	// slice is wazero's own field, since wazero has no setting for a stack's size and no way to ask for it.
	slice   reflect.Value
	charged int64
}

type callStackKey struct{}

// installStackCheck provides the check that hardened code calls. The check ends a killed command, and charges
// its stack.
func installStackCheck(ctx context.Context, runtime wazero.Runtime) error {
	check := api.GoFunc(func(ctx context.Context, _ []uint64) {
		stopIfKilled(ctx)
		if !ctx.Value(callStackKey{}).(*callStack).charge() {
			panic(errStackOverflow) // which wazero turns into a trap
		}
	})
	_, err := runtime.NewHostModuleBuilder(checkModule).
		NewFunctionBuilder().WithGoFunction(check, nil, nil).Export(checkFunction).
		Instantiate(ctx)
	return err
}

// call runs an exported function, and points s at that call's stack.
func (s *callStack) call(ctx context.Context, function api.Function) error {
	engine := reflect.Indirect(reflect.ValueOf(function))
	if engine.Kind() != reflect.Struct {
		return errStackHidden
	}
	s.slice = engine.FieldByName("stack")
	if s.slice.Kind() != reflect.Slice {
		return errStackHidden
	}
	_, err := function.Call(ctx)
	if errors.Is(err, errStackOverflow) {
		return errStackOverflow // without wazero's list of identical frames
	}
	return err
}

// charge charges what the stack has grown by, and reports whether that fits.
func (s *callStack) charge() bool {
	size := int64(s.slice.Cap()) * int64(s.slice.Type().Elem().Size())
	more := size*stackOverhead - s.charged
	if more <= 0 {
		return true
	}
	if !s.budget.take(more) {
		return false
	}
	s.charged += more
	return true
}

func (s *callStack) release() { s.budget.give(s.charged) }
