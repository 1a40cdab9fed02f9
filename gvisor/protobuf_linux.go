package gvisor

import (
	"iter"

	"google.golang.org/protobuf/encoding/protowire"
)

// A fieldValue is the value of a field in a protocol buffer: a number, or bytes.
type fieldValue struct {
	number uint64
	bytes  []byte
}

// fields iterates over the fields of a protocol buffer. It stops at the first field that is malformed.
func fields(message []byte) iter.Seq2[protowire.Number, fieldValue] {
	return func(yield func(protowire.Number, fieldValue) bool) {
		for len(message) > 0 {
			number, kind, size := protowire.ConsumeField(message)
			if size < 0 {
				return
			}
			_, _, tagSize := protowire.ConsumeTag(message)
			var value fieldValue
			switch kind {
			case protowire.VarintType:
				value.number, _ = protowire.ConsumeVarint(message[tagSize:])
			case protowire.BytesType:
				value.bytes, _ = protowire.ConsumeBytes(message[tagSize:])
			}
			message = message[size:]
			if !yield(number, value) {
				return
			}
		}
	}
}
