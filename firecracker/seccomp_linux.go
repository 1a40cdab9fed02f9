package firecracker

import (
	"bytes"
	"encoding/binary"
	"os"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/provider"
)

const (
	// acceptVariable, set to 1, stands for [Options.WithoutSeccomp].
	acceptVariable   = "SANDBOX_FIRECRACKER_WITHOUT_SECCOMP"
	unfilteredCaveat = "This build of Firecracker has no seccomp filters."
)

// checkSeccomp returns an obstacle if the monitor has no seccomp filters, unless the caller accepts that.
func (h *host) checkSeccomp() error {
	if h.hasSeccomp || h.WithoutSeccomp || os.Getenv(acceptVariable) == "1" {
		return nil
	}
	return &provider.Obstacle{
		Reason: h.Binary + " has no seccomp filters, like every GNU or debug build",
		Remedy: installFirecracker + ", or accept this one with " + acceptVariable + "=1",
	}
}

// hasSeccompFilters reports whether the monitor at path has a filter in it that traps system calls. The kernel cannot
// be asked, since a build without filters installs one that allows everything.
func hasSeccompFilters(path string) (bool, error) {
	data, err := os.ReadFile(path)
	// Every filter starts by loading the architecture.
	start := encode(unix.SockFilter{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: 4})
	for {
		i := bytes.Index(data, start)
		if i < 0 {
			return false, err
		}
		data = data[i+len(start):]
		if traps(data) {
			return true, nil
		}
	}
}

// traps reports whether data starts with the rest of a filter, and that filter can trap a call.
func traps(data []byte) bool {
	const size = unix.SizeofSockFilter
	for i := 0; i+size <= len(data); i += size {
		code := binary.LittleEndian.Uint16(data[i:])
		operand := binary.LittleEndian.Uint32(data[i+4:])
		isArchitectureTest := code == unix.BPF_JMP|unix.BPF_JEQ &&
			(operand == unix.AUDIT_ARCH_X86_64 || operand == unix.AUDIT_ARCH_AARCH64)
		switch {
		case i == 0 && !isArchitectureTest, code == 0, code > 0xff:
			return false
		case code == unix.BPF_RET && operand == unix.SECCOMP_RET_TRAP:
			return true
		}
	}
	return false
}

// encode returns an instruction as the monitor stores it.
func encode(instruction unix.SockFilter) []byte {
	data, _ := binary.Append(nil, binary.LittleEndian, instruction) // its size is fixed
	return data
}
