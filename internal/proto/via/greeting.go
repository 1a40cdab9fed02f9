package via

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"
	"time"

	"github.com/sandbox/sandbox/internal/text/printable"
)

const (
	// Version covers all of this package. The two sides must have the same.
	Version = 1

	// marker, with a version and a line feed, is the first thing that the far side says. A login may print more before.
	marker = "sandbox-remote protocol "
	// maxBanner bounds what comes before marker, and maxLine each line after.
	maxBanner = 1 << 20
	maxLine   = 16 << 10
)

// ErrRefused is a far side that another attempt would not make any more willing.
var ErrRefused = errors.New("the far side cannot be used")

// A Hello is the near side's part of the greeting.
type Hello struct {
	Session string `json:"session"`
	// IsNew asks for the session to be made. Otherwise it must exist.
	IsNew bool `json:"new"`
	// Patience is how long a sandbox runs on with no connection.
	Patience time.Duration `json:"patience"`
}

// A reply is the far side's answer to a Hello.
type reply struct {
	Refusal string `json:"refusal,omitzero"`
}

// AwaitMarker reads r up to the end of the far side's first line. It returns [io.EOF] if there is no such line.
func AwaitMarker(r *bufio.Reader) error {
	var banner []byte
	for !bytes.HasSuffix(banner, []byte(marker)) {
		next, err := r.ReadByte()
		if err != nil {
			return err
		}
		banner = append(banner, next)
		if len(banner) > maxBanner {
			return fmt.Errorf("%w: the command printed %d KiB, and no greeting", ErrRefused, maxBanner>>10)
		}
	}
	version, err := readLine(r)
	switch {
	case err != nil:
		return err
	case strings.HasSuffix(version, "\r"):
		return fmt.Errorf("%w: the command gives it a terminal, which would garble the stream; leave out -t", ErrRefused)
	case version != strconv.Itoa(Version):
		return fmt.Errorf("%w: its `sandbox` speaks protocol %.20q, and this one %d; install the same release on both",
			ErrRefused, version, Version)
	}
	return nil
}

// Greet follows [AwaitMarker], and is the rest of the near side's greeting.
func Greet(r *bufio.Reader, w io.Writer, hello Hello) error {
	if err := json.NewEncoder(w).Encode(hello); err != nil {
		return err
	}
	var answer reply
	if err := readJSON(r, &answer); err != nil {
		return err
	}
	if answer.Refusal != "" {
		return fmt.Errorf("%w: %s", ErrRefused, printable.Line(answer.Refusal))
	}
	return nil
}

// AnswerGreeting is the far side's greeting. An error from accept is the near side's refusal too.
func AnswerGreeting(r *bufio.Reader, w io.Writer, accept func(Hello) error) error {
	if _, err := fmt.Fprintf(w, "%s%d\n", marker, Version); err != nil {
		return err
	}
	var hello Hello
	if err := readJSON(r, &hello); err != nil {
		return err
	}
	if err := accept(hello); err != nil {
		return errors.Join(err, json.NewEncoder(w).Encode(reply{err.Error()}))
	}
	return json.NewEncoder(w).Encode(reply{})
}

func readJSON(r *bufio.Reader, value any) error {
	line, err := readLine(r)
	if err != nil {
		return err
	}
	if json.Unmarshal([]byte(line), value) != nil {
		return fmt.Errorf("%w: %.100q came in the middle of the greeting", ErrRefused, line)
	}
	return nil
}

// readLine returns the next line without its line feed.
func readLine(r *bufio.Reader) (string, error) {
	var line []byte
	for len(line) < maxLine {
		next, err := r.ReadByte()
		if err != nil || next == '\n' {
			return string(line), err
		}
		line = append(line, next)
	}
	return "", fmt.Errorf("%w: a line of the greeting is longer than %d bytes", ErrRefused, maxLine)
}
