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
	signalKeys := s.signalKeys()
	for len(keys) > 0 {
		if slices.Contains(signalKeys, keys[0]) {
			s.discardTypedAhead()
		}
		end := 1
		for end < len(keys) && !slices.Contains(signalKeys, keys[end]) {
			end++
		}
		n, err := s.stdin.Write(keys[:end])
		written += n
		if err != nil {
			return written, err
		}
		keys = keys[end:]
	}
	return written, nil
}

// signalKeys returns the keys that now discard the terminal's unread lines.
func (s *stdio) signalKeys() (keys []byte) {
	var settings *unix.Termios
	err := withFD(s.stdin, func(fd int) (err error) {
		settings, err = unix.IoctlGetTermios(fd, unix.TCGETS)
		return err
	})
	const wanted = unix.ISIG | unix.ICANON
	if err != nil || settings.Lflag&(wanted|unix.NOFLSH) != wanted {
		return nil
	}
	for _, index := range []int{unix.VINTR, unix.VSUSP, unix.VQUIT} {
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
