//go:build linux

package guest

import (
	"slices"

	"golang.org/x/sys/unix"
)

// maxTypedAhead is more lines than a terminal's queue holds.
const maxTypedAhead = 1 << 17

// typeKeys writes to a command's terminal.
//
// Ctrl-C, Ctrl-Z and Ctrl-\ discard what has been typed ahead, and send their signal at once. gVisor does not look at
// a key until the lines before it have been read, so typeKeys discards those itself. On Linux that changes nothing.
func (s *stdio) typeKeys(keys []byte) (written int, _ error) {
	settings, err := s.settings()
	if err != nil {
		return s.stdin.Write(keys)
	}
	signalKeys := signalKeysOf(settings)
	for len(keys) > 0 {
		write, end := s.stdin.Write, 1
		if slices.Contains(signalKeys, keys[0]) {
			write = func(key []byte) (int, error) { return s.typeSignalKey(key[0], settings) }
		} else {
			for end < len(keys) && !slices.Contains(signalKeys, keys[end]) {
				end++
			}
		}
		n, err := write(keys[:end])
		written += n
		if err != nil {
			return written, err
		}
		keys = keys[end:]
	}
	return written, nil
}

// typeSignalKey types one of signalKeysOf(settings).
func (s *stdio) typeSignalKey(key byte, settings *unix.Termios) (int, error) {
	const discarding = unix.ISIG | unix.ICANON
	if settings.Lflag&(discarding|unix.NOFLSH) == discarding {
		s.discardTypedAhead()
	}
	if kernelKeepsSignalKeys() {
		return s.typeForOlderKernel(key, settings)
	}
	return s.stdin.Write([]byte{key})
}

// settings returns the terminal's settings.
func (s *stdio) settings() (settings *unix.Termios, _ error) {
	err := withFD(s.stdin, func(fd int) (err error) {
		settings, err = unix.IoctlGetTermios(fd, unix.TCGETS)
		return err
	})
	return settings, err
}

// signalKeyIndexes are the places of the signal keys in a terminal's settings.
var signalKeyIndexes = []int{unix.VINTR, unix.VSUSP, unix.VQUIT}

// signalKeysOf returns the keys that send a signal, if the terminal has signals on.
func signalKeysOf(settings *unix.Termios) (keys []byte) {
	for _, index := range signalKeyIndexes {
		if key := settings.Cc[index]; key != 0 { // zero disables a key
			keys = append(keys, key)
		}
	}
	return keys
}

// discardTypedAhead reads the lines that the command has not. After a failure the key is only late.
func (s *stdio) discardTypedAhead() {
	fd, err := unix.Open(s.terminalPath, unix.O_RDONLY|unix.O_NOCTTY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return
	}
	defer unix.Close(fd)
	line := make([]byte, 4096)
	for range maxTypedAhead {
		if _, err := unix.Read(fd, line); err != nil {
			return
		}
	}
}
