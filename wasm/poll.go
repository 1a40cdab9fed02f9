package wasm

import (
	"context"
	"encoding/binary"
	"math"
	"slices"

	"github.com/tetratelabs/wazero/api"
	"github.com/tetratelabs/wazero/experimental/sys"
)

// The layout of poll_oneoff's subscriptions and events. Both begin with 8 bytes of the caller's.
const (
	subscriptionSize, subscriptionType, subscriptionFile = 48, 8, 16
	eventSize, eventErrno, eventType                     = 32, 8, 10

	fileReadable, fileWritable = 1, 2
)

type stdinKey struct{}

// pollFiles answers poll_oneoff at once if it asks about anything that is always
// ready, which is all but clocks and standard input. The stock function would sleep.
func pollFiles(stock, fdstat api.GoModuleFunction) api.GoModuleFunc {
	return func(ctx context.Context, module api.Module, stack []uint64) {
		memory, count, outAt, resultAt := module.Memory(), api.DecodeU32(stack[2]), api.DecodeU32(stack[1]), api.DecodeU32(stack[3])
		in, inFits := memory.Read(api.DecodeU32(stack[0]), count*subscriptionSize)
		out, outFits := memory.Read(outAt, count*eventSize)
		if !inFits || !outFits || count > math.MaxUint32/subscriptionSize {
			stack[0] = wasiFault
			return
		}
		if !anyAlwaysReady(in) {
			stock.Call(ctx, module, stack)
			return
		}
		hasInput, _ := ctx.Value(stdinKey{}).(*input).Poll(sys.POLLIN, 0)
		var events uint32
		for subscription := range slices.Chunk(in, subscriptionSize) {
			kind := subscription[subscriptionType]
			if !isAlwaysReady(subscription) && (kind != fileReadable || !hasInput) {
				continue
			}
			event := [eventSize]byte{eventType: kind}
			copy(event[:eventErrno], subscription)
			// Only wazero knows which descriptors are open. Its answer goes where the event will.
			call := []uint64{uint64(binary.LittleEndian.Uint32(subscription[subscriptionFile:])), uint64(outAt + events*eventSize)}
			fdstat.Call(ctx, module, call)
			event[eventErrno] = byte(call[0])
			copy(out[events*eventSize:], event[:])
			events++
		}
		if stack[0] = 0; !memory.WriteUint32Le(resultAt, events) {
			stack[0] = wasiFault
		}
	}
}

func anyAlwaysReady(subscriptions []byte) bool {
	for subscription := range slices.Chunk(subscriptions, subscriptionSize) {
		if isAlwaysReady(subscription) {
			return true
		}
	}
	return false
}

func isAlwaysReady(subscription []byte) bool {
	kind := subscription[subscriptionType]
	return kind == fileWritable || kind == fileReadable && binary.LittleEndian.Uint32(subscription[subscriptionFile:]) != 0
}
