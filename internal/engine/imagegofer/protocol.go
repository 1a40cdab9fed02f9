//go:build linux

// Package imagegofer carries a memory image between gVisor's kernel and a sandbox's owner, so that the image is never
// written out in the clear, and a resumed guest gets its pages as it needs them.
//
// If a checkpoint's directory has the file gcs_opts.json, runsc starts its sidecar "checkpointgofer" and gives it a
// socket to the kernel. The agent stands in for that program: see [Run]. It relays the kernel's reads and writes to a
// [Server] in the owner, which has the keys and the store. The gofer is a process of its own for two reasons. The pages
// that it fills count towards the sandbox's cgroup, and the owner never parses what the kernel sends.
package imagegofer

// Program is the sidecar's file name, and Role is the name under which runsc runs it.
const (
	Program = "checkpointgofer"
	Role    = "runsc-checkpointgofer"
)

const (
	// optionsFile has runsc use the gofer, and socketFile is where the gofer finds the server.
	optionsFile = "gcs_opts.json"
	socketFile  = "image-1.sock" // the number is the version of this protocol

	// maxFiles, maxName and maxTransfer bound the files of an image, their names, and one read or write.
	maxFiles    = 8
	maxName     = 64
	maxTransfer = 256 << 10
)

// An operation is what the gofer asks of the server. The server hangs up after any failure.
type operation uint32

const (
	// opOpen and opCreate are followed by a name, and answered with the file's size, or -1 if there is no such file.
	// Files are numbered from zero, in the order in which they were opened or created.
	opOpen operation = iota + 1
	opCreate
	// opRead is answered with the bytes.
	opRead
	// opAppend is followed by the bytes, and has no answer.
	opAppend
	// opFinish is answered with zero, once the server has the whole file.
	opFinish
)

// A request starts each message to the server. Like the answers, it is big-endian.
type request struct {
	Op     operation
	File   uint32
	Offset int64
	Length uint32
}
