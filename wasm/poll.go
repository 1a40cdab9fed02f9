package wasm

import (
	"context"
	"encoding/binary"
	"math"
	"slices"

	"github.com/tetratelabs/wazero/api"
	"github.com/tetratelabs/wazero/experimental/sys"
)

// The sizes of poll_oneoff's subscriptions and events, and the offsets of their fields. Both begin with 8 bytes of
// the caller's own data.
const (
	subscriptionSize = 48
	subscriptionType = 8
	subscriptionFile = 16

	eventSize  = 32
	eventErrno = 8
	eventType  = 10
)

// The types of subscription that concern a file.
const (
	fileReadable = 1
	fileWritable = 2
)

type stdinKey struct{}

// pollFiles wraps wazero's poll_oneoff, stock, which would sleep. The wrapper answers at once if the guest asks
// about anything that is always ready, which is everything but clocks and standard input.
func pollFiles(stock, fdstat api.GoModuleFunction) api.GoModuleFunc {
	return func(ctx context.Context, module api.Module, stack []uint64) {
		memory := module.Memory()
		outAt := api.DecodeU32(stack[1])
		count := api.DecodeU32(stack[2])
		resultAt := api.DecodeU32(stack[3])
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
			// Only wazero knows which descriptors are open. fdstat writes its result where the event will overwrite it.
			fd := binary.LittleEndian.Uint32(subscription[subscriptionFile:])
			call := []uint64{uint64(fd), uint64(outAt + events*eventSize)}
			fdstat.Call(ctx, module, call)
			event[eventErrno] = byte(call[0])
			copy(out[events*eventSize:], event[:])
			events++
		}
		stack[0] = 0
		if !memory.WriteUint32Le(resultAt, events) {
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

// isAlwaysReady reports whether a subscription is to write, or to read anything but standard input.
func isAlwaysReady(subscription []byte) bool {
	kind := subscription[subscriptionType]
	return kind == fileWritable || kind == fileReadable && binary.LittleEndian.Uint32(subscription[subscriptionFile:]) != 0
}
