// Work does what its arguments say or, given none, what each line of its input does.
package main

import (
	"bufio"
	"cmp"
	"crypto/rand"
	"fmt"
	"io"
	"log"
	"math/big"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"time"
)

var (
	buf = make([]byte, 64<<10)
	// held is the memory that the order "hold" has filled.
	held []byte
)

func main() {
	in := bufio.NewReader(os.Stdin)
	if len(os.Args) > 1 {
		do(os.Args[1:], in)
		if held != nil {
			time.Sleep(24 * time.Hour)
		}
		return
	}
	for line, err := in.ReadString('\n'); err == nil; line, err = in.ReadString('\n') {
		do(strings.Fields(line), in)
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

// do carries out one order. The orders "write", "hold", "change", "scatter" and "run" print "!" when they are done.
func do(args []string, in io.Reader) {
	switch args[0] {
	case "true":
		return
	case "run":
		run(args[1:])
		return
	}
	size := must(strconv.ParseInt(args[1], 10, 64))
	switch args[0] {
	case "print":
		for ; size > 0; size -= int64(len(buf)) {
			must(os.Stdout.Write(buf[:min(size, int64(len(buf)))]))
		}
	case "write":
		file := must(os.Create("/file"))
		must(io.CopyBuffer(struct{ io.Writer }{file}, io.LimitReader(in, size), buf))
		file.Close()
		fmt.Print("!")
	case "read":
		file := must(os.Open("/file"))
		must(io.CopyBuffer(struct{ io.Writer }{os.Stdout}, io.LimitReader(file, size), buf))
		file.Close()
	case "spin":
		fmt.Print(spin(size))
	case "sort":
		fmt.Print(sortNumbers(size))
	case "hold":
		held = make([]byte, size)
		rand.Read(held)
		fmt.Print("!")
	case "change": // so many bytes, in one run
		rand.Read(held[len(held)/2:][:size])
		fmt.Print("!")
	case "scatter": // as many pages as hold so many bytes, each by itself
		for range size / 4096 {
			held[must(rand.Int(rand.Reader, big.NewInt(int64(len(held))))).Int64()]++
		}
		fmt.Print("!")
	}
}

// spin is a tight loop: a few instructions, with no call and no use of memory.
func spin(turns int64) uint64 {
	x := uint64(1)
	for range turns {
		x = next(x)
	}
	return x
}

// next is a step of a xorshift generator.
func next(x uint64) uint64 {
	x ^= x << 13
	x ^= x >> 7
	return x ^ x<<17
}

// sortNumbers is ordinary code, with short loops and many small calls. It returns the least number.
func sortNumbers(count int64) uint64 {
	numbers := []uint64{1}
	for i := range count {
		numbers = append(numbers, next(numbers[i]))
	}
	slices.SortFunc(numbers, cmp.Compare)
	return numbers[0]
}

// run is the least that any agent does for a command: start the command, and pass on its output from a pipe.
func run(args []string) {
	cmd := exec.Command("/bin/"+args[0], args[1:]...) //nolint:noctx // the command ends with its sandbox
	output := must(cmd.StdoutPipe())
	must(0, cmd.Start())
	must(io.CopyBuffer(struct{ io.Writer }{os.Stdout}, struct{ io.Reader }{output}, buf))
	must(0, cmd.Wait())
	fmt.Print("!")
}
