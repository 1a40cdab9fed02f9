// Snoop is the untrusted program: it tries to read each file that it is given.
package main

import (
	"fmt"
	"os"
)

func main() {
	for _, path := range os.Args[1:] {
		if text, err := os.ReadFile(path); err != nil {
			fmt.Println("refused:", err)
		} else {
			fmt.Printf("read %s: %s\n", path, text)
		}
	}
}
