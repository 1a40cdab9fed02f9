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

var commands = map[string]func(args []string) error{
	"echo":   func(a []string) error { return say(strings.Join(a, " ")) },
	"quote":  func(a []string) error { return say(fmt.Sprintf("%q", a)) },
	"env":    func([]string) error { return say(strings.Join(os.Environ(), "\n")) },
	"now":    func([]string) error { return say(time.Now().Unix()) },
	"random": func([]string) error { return say(rand.Text()) },
	"pwd":    func([]string) error { return sayResult(os.Getwd()) },
	"count":  func([]string) error { return sayResult(io.Copy(io.Discard, os.Stdin)) },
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

func say(value any) error {
	_, err := fmt.Println(value)
	return err
}

func sayResult[T any](value T, err error) error {
	if err != nil {
		return err
	}
	return say(value)
}

func number(text string) int {
	n, err := strconv.Atoi(text)
	if err != nil {
		panic(err)
	}
	return n
}

func exit(args []string) error {
	fmt.Fprint(os.Stdout, "out")
	fmt.Fprint(os.Stderr, "err")
	os.Exit(number(args[0]))
	return nil
}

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

func first([]string) error {
	_, err := io.CopyN(os.Stdout, os.Stdin, 1)
	return err
}

func seq(args []string) error {
	out := bufio.NewWriter(os.Stdout)
	for i := range number(args[0]) {
		out.WriteString(strconv.Itoa(i+1) + "\n") //nolint:errcheck // Flush reports it
	}
	out.WriteString("END") //nolint:errcheck // as above
	return out.Flush()
}

func flood(args []string) error {
	fmt.Print("HEAD")
	chunk := bytes.Repeat([]byte("y\n"), 32<<10)
	for left := number(args[0]); left > 0; left -= len(chunk) {
		if _, err := os.Stdout.Write(chunk[:min(left, len(chunk))]); err != nil {
			return err
		}
	}
	fmt.Print("TAIL")
	os.Exit(3)
	return nil
}

func hang(args []string) error {
	fmt.Println("start")
	switch args[0] {
	case "spin":
		for { //nolint:staticcheck,revive // that is the point
		}
	case "read":
		return first(nil)
	}
	time.Sleep(time.Hour)
	return nil
}

// alloc takes some MiB. With a second argument it holds them until its input ends.
func alloc(args []string) error {
	var held [][]byte
	for range number(args[0]) {
		held = append(held, bytes.Repeat([]byte{1}, 1<<20))
	}
	if len(args) > 1 {
		fmt.Println("start")
		_, _ = io.Copy(io.Discard, os.Stdin)
	}
	runtime.KeepAlive(held)
	return say("allocated")
}

func ls(args []string) error {
	entries, err := os.ReadDir(args[0])
	for _, entry := range entries {
		fmt.Println(entry.Name())
	}
	return err
}

func hash(args []string) error {
	file, err := os.Open(args[0])
	if err != nil {
		return err
	}
	sum := sha256.New()
	if _, err := io.Copy(sum, file); err != nil {
		return err
	}
	return say(fmt.Sprintf("%x", sum.Sum(nil)))
}

// fill writes some MiB to a file. With a third argument it removes the name first.
func fill(args []string) error {
	file, err := os.Create(args[0])
	if err == nil && len(args) > 2 {
		err = os.Remove(args[0])
	}
	chunk := bytes.Repeat([]byte{1}, 1<<20)
	for n := number(args[1]); n > 0 && err == nil; n-- {
		_, err = file.Write(chunk)
	}
	return err
}
