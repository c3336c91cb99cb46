// The firmware of a PC that runs one job: enters long mode, enables AVX-512, calls run_job.
// There is no interrupt table, so any fault ends the emulator before it has saved a result.

#define PAGE_TABLES 0x1000
#define STACK 0x90000
#define PRESENT_WRITABLE 0x3
#define HUGE_PAGE 0x80

  .section .boot, "ax"
  .code16
real_mode:
  lgdtl %cs:descriptors_pointer - real_mode
  mov $0x11, %eax  // CR0: protected mode, caches on
  mov %eax, %cr0
  ljmpl $code32 - descriptors, $protected_mode

  .code32
protected_mode:
  mov $data - descriptors, %eax
  mov %eax, %ds
  mov %eax, %es
  mov %eax, %ss

  // Bochs reads an image into consecutive host memory, but gives that memory to the guest's
  // addresses in the order of their first use. So use the arena first, from the bottom up.
  mov $ARENA, %esi
1:
  mov (%esi), %eax
  add $0x1000, %esi
  cmp $ARENA + CAPACITY, %esi
  jb 1b

  // Map the first and the fourth GiB, which hold the RAM and this ROM, to themselves.
  movl $PAGE_TABLES + 0x1000 + PRESENT_WRITABLE, PAGE_TABLES
  movl $HUGE_PAGE + PRESENT_WRITABLE, PAGE_TABLES + 0x1000
  movl $0xc0000000 + HUGE_PAGE + PRESENT_WRITABLE, PAGE_TABLES + 0x1000 + 3 * 8
  mov $PAGE_TABLES, %eax
  mov %eax, %cr3
  mov $(1 << 5) | (1 << 9) | (1 << 18), %eax  // CR4: PAE, OSFXSR, OSXSAVE
  mov %eax, %cr4
  mov $0xc0000080, %ecx  // EFER
  rdmsr
  or $1 << 8, %eax  // long mode
  wrmsr
  mov $0x80000011, %eax  // CR0: paging too
  mov %eax, %cr0
  ljmp $code64 - descriptors, $long_mode

  .code64
long_mode:
  xor %ecx, %ecx
  xor %edx, %edx
  mov $0xe7, %eax  // XCR0: x87, SSE, AVX, mask registers and both parts of the ZMM state
  xsetbv
  mov $STACK, %esp
  call run_job
  xchg %bx, %bx  // stops Bochs in its debugger, which saves the arena

  .balign 8
descriptors:
  .quad 0
code32:
  .quad 0x00cf9b000000ffff
data:
  .quad 0x00cf93000000ffff
code64:
  .quad 0x00af9b000000ffff
descriptors_pointer:
  .word descriptors_pointer - descriptors - 1
  .long descriptors

  .code16
  .org 0xfff0  // where the processor starts
  jmp real_mode
  .org 0x10000

  .section .note.GNU-stack, ""
