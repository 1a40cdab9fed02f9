// Guest is the program that the conformance suite runs in sandboxes. It builds
// for Linux and for WASI, so that one test means the same on every engine.
package main

import (
	"bufio"
	"bytes"
	"crypto/rand"
	"crypto/sha256"
	"fmt"
	"io"
	"os"
	"runtime"
	"strconv"
	"strings"
	"time"
)

// commands maps the program's first argument to a function that takes the other arguments. Other files add to the
// map.
var commands = map[string]func(args []string) error{
	"echo":   func(a []string) error { return printLine(strings.Join(a, " ")) },
	"quote":  func(a []string) error { return printLine(fmt.Sprintf("%q", a)) },
	"env":    func([]string) error { return printLine(strings.Join(os.Environ(), "\n")) },
	"now":    func([]string) error { return printLine(time.Now().Unix()) },
	"random": func([]string) error { return printLine(rand.Text()) },
	"pwd":    func([]string) error { return printResult(os.Getwd()) },
	"count":  func([]string) error { return printResult(io.Copy(io.Discard, os.Stdin)) },
	"exit":   exit, "cat": cat, "first": first, "seq": seq, "flood": flood, "hang": hang, "alloc": alloc,

	"write":   func(a []string) error { return os.WriteFile(a[0], []byte(a[1]), 0o644) },
	"mkdir":   func(a []string) error { return os.MkdirAll(a[0], 0o755) },
	"remove":  func(a []string) error { return os.RemoveAll(a[0]) },
	"rename":  func(a []string) error { return os.Rename(a[0], a[1]) },
	"symlink": func(a []string) error { return os.Symlink(a[0], a[1]) },
	"link":    func(a []string) error { return os.Link(a[0], a[1]) },
	"ls":      ls, "hash": hash, "fill": fill,
}

func main() {
	if err := commands[os.Args[1]](os.Args[2:]); err != nil {
		fmt.Fprintln(os.Stderr, strings.ToLower(err.Error()))
		os.Exit(1)
	}
}

func printLine(value any) error {
	_, err := fmt.Println(value)
	return err
}

func printResult[T any](value T, err error) error {
	if err != nil {
		return err
	}
	return printLine(value)
}

func mustAtoi(text string) int {
	n, err := strconv.Atoi(text)
	if err != nil {
		panic(err)
	}
	return n
}

// exit writes to both output streams, and exits with the given status.
func exit(args []string) error {
	fmt.Fprint(os.Stdout, "out")
	fmt.Fprint(os.Stderr, "err")
	os.Exit(mustAtoi(args[0]))
	return nil
}

// cat copies a file, or else its input, to its output.
func cat(args []string) (err error) {
	from := os.Stdin
	if len(args) > 0 {
		if from, err = os.Open(args[0]); err != nil {
			return err
		}
	}
	_, err = io.Copy(struct{ io.Writer }{os.Stdout}, struct{ io.Reader }{from})
	return err
}

// first copies one byte of its input to its output.
func first([]string) error {
	_, err := io.CopyN(os.Stdout, os.Stdin, 1)
	return err
}

// seq prints the numbers from 1 to the given one, and then "END".
func seq(args []string) error {
	out := bufio.NewWriter(os.Stdout)
	for i := range mustAtoi(args[0]) {
		out.WriteString(strconv.Itoa(i+1) + "\n") //nolint:errcheck // Flush reports it
	}
	out.WriteString("END") //nolint:errcheck // as above
	return out.Flush()
}

// flood prints the given number of bytes between "HEAD" and "TAIL", and exits with status 3.
func flood(args []string) error {
	fmt.Print("HEAD")
	chunk := bytes.Repeat([]byte("y\n"), 32<<10)
	for left := mustAtoi(args[0]); left > 0; left -= len(chunk) {
		if _, err := os.Stdout.Write(chunk[:min(left, len(chunk))]); err != nil {
			return err
		}
	}
	fmt.Print("TAIL")
	os.Exit(3)
	return nil
}

// hang prints "start", and then spins, waits for a byte of input or sleeps, as its argument says.
func hang(args []string) error {
	fmt.Println("start")
	switch args[0] {
	case "spin":
		for { //nolint:staticcheck,revive // the loop is meant to spin
		}
	case "read":
		return first(nil)
	}
	time.Sleep(time.Hour)
	return nil
}

// alloc allocates the given number of MiB. With a second argument it holds the memory until its input ends.
func alloc(args []string) error {
	var held [][]byte
	for range mustAtoi(args[0]) {
		held = append(held, bytes.Repeat([]byte{1}, 1<<20))
	}
	if len(args) > 1 {
		fmt.Println("start")
		_, _ = io.Copy(io.Discard, os.Stdin)
	}
	runtime.KeepAlive(held)
	return printLine("allocated")
}

func ls(args []string) error {
	entries, err := os.ReadDir(args[0])
	for _, entry := range entries {
		fmt.Println(entry.Name())
	}
	return err
}

// hash prints the SHA-256 of a file.
func hash(args []string) error {
	file, err := os.Open(args[0])
	if err != nil {
		return err
	}
	sum := sha256.New()
	if _, err := io.Copy(sum, file); err != nil {
		return err
	}
	return printLine(fmt.Sprintf("%x", sum.Sum(nil)))
}

// fill writes the given number of MiB to a file. With a third argument it removes the file's name first.
func fill(args []string) error {
	file, err := os.Create(args[0])
	if err != nil {
		return err
	}
	if len(args) > 2 {
		if err := os.Remove(args[0]); err != nil {
			return err
		}
	}
	chunk := bytes.Repeat([]byte{1}, 1<<20)
	for range mustAtoi(args[1]) {
		if _, err := file.Write(chunk); err != nil {
			return err
		}
	}
	return nil
}
